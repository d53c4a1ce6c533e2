"""The head and its loss in chunks, against plain cross-entropy on whole logits."""

import itertools
from functools import partial

import pytest
import torch
import transformers
from harness.models.gpt import GPT
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from harness import Trainer
from harness.parallel.groups import Group
from harness.parallel.model import HeadSplit
from harness.tasks import chunked_loss
from harness.tasks.causal_lm import CausalLM
from harness.tasks.deferred_logits import SMALLEST_VOCABULARY, DeferredLogits, deferring
from tests import reference
from tests.running import ENGINES, assert_close, on_ranks

WORDS = SMALLEST_VOCABULARY
SMALL = partial(GPT, WORDS, 50, 2, 8, 2)


def samples(count=6):
    tokens = torch.randint(WORDS, (count, 51), generator=torch.Generator().manual_seed(0))
    labels = tokens[:, 1:].clone()
    labels[1, 9:], labels[2] = -100, -100
    return tokens[:, :-1], labels


def gradients(loss, tensors):
    return torch.autograd.grad(3 * loss, [tensor for tensor in tensors if tensor.requires_grad], allow_unused=True)


@settings(max_examples=40)
@given(st.integers(1, 200), st.sampled_from([0.0, 0.2]), st.sampled_from([0.0, 0.3]), *[st.booleans()] * 3)
def test_any_count_of_rows_with_a_bias_a_cap_or_a_frozen_head(rows, smoothing, z_loss, has_bias, is_capped, is_frozen):
    torch.manual_seed(rows)
    head, hidden = (
        torch.nn.Linear(4, 9, has_bias).requires_grad_(not is_frozen),
        torch.randn(rows, 4, requires_grad=True),
    )
    targets = torch.randint(9, (rows,)).masked_fill(torch.rand(rows) < 0.3, -100)

    def capped(logits):
        return torch.tanh(logits / 0.5) * 0.5 if is_capped else logits

    def by_row(logits):
        z_losses = z_loss * logits.logsumexp(1).square() * (targets != -100)
        return cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing) + z_losses, z_losses

    plain, deferred = (
        capped(head(hidden)),
        capped(DeferredLogits(hidden, head, torch.float32, HeadSplit(Group(), Group()))),
    )
    total, z_total = chunked_loss.summed_loss(deferred, targets, smoothing, z_loss)
    torch.testing.assert_close(z_total, by_row(plain)[1].sum())
    weights = torch.rand(rows)
    weighted = chunked_loss.losses_by_row(deferred, targets, smoothing, z_loss) @ weights
    for losses in ((by_row(plain)[0].sum(), total), (by_row(capped(head(hidden)))[0] @ weights, weighted)):
        torch.testing.assert_close(
            *((loss, gradients(loss, [hidden, *head.parameters()])) for loss in losses), rtol=1e-4, atol=1e-4
        )
    expected = cross_entropy(plain, targets, reduction="none"), plain.argmax(1)
    torch.testing.assert_close(chunked_loss.losses_and_predictions(deferred, targets), expected)


def published(kind, **options):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, num_key_value_heads=2, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    "build",
    [
        SMALL,
        partial(published, "llama"),
        partial(published, "gemma2", final_logit_softcapping=0.1),
        partial(published, "granite", logits_scaling=0.1),
        partial(published, "mixtral", output_router_logits=True),
    ],
    ids=["gpt", "llama", "gemma2", "granite", "mixtral"],
)
def test_the_task_gives_the_same_with_no_whole_logits(build, monkeypatch):
    model, outcomes = build(), []
    for task in (CausalLM(0.1, chunked_loss=False, z_loss=0.01), CausalLM(0.1, z_loss=0.01)):
        loss = task.loss(model, samples())
        loss = loss["loss"] if isinstance(loss, dict) else loss
        outcomes.append((loss, gradients(loss, model.parameters()), task.evaluate(model, samples())))
        monkeypatch.setattr(DeferredLogits, "tensor", property(lambda _: pytest.fail("the logits were materialized")))
        monkeypatch.setattr(CausalLM, "_rows", None)
    torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-5)


def test_a_hook_or_any_other_use_gets_the_real_logits():
    model, (tokens, _) = SMALL(), samples()
    with deferring(model):
        deferred = model(tokens)
    deferred[..., 0] = 7
    torch.testing.assert_close(
        torch.cat([deferred * 2, -deferred])[:, :, 1:], torch.cat([model(tokens) * 2, -model(tokens)])[:, :, 1:]
    )
    assert deferred.is_materialized and (deferred.float()[..., 0] == 7).all()
    model.register_forward_hook(lambda *_: None)
    with deferring(model):
        assert isinstance(model(tokens), torch.Tensor)


def trained(engine, precision="fp32"):
    trainer = {"batch_size": 5, "micro_batch_size": 2, "shuffle": False}
    job = Trainer(
        SMALL,
        "causal_lm",
        reference.sgd,
        engine=engine,
        precision=precision,
        trainer=trainer,
        init={"weights": "start.safetensors"},
    )
    losses = [job.step(batch).loss for batch in itertools.islice(job.batches(list(zip(*samples(), strict=True))), 2)]
    return losses, job.state_dict(), job.validate(list(zip(*samples(), strict=True)))["val/loss"]


def test_on_every_engine_and_in_half_precision():
    net, data = reference.fresh(SMALL), list(zip(*samples(), strict=True))
    reference.start_weights(net)
    losses = reference.train(net, reference.in_order(data, 5, True), 2, reference.sgd)[0]
    cases = [(name, "fp32", 2e-5) for name in ENGINES] + [
        ("fsdp2", "bf16", 3e-2),
        ("fairscale-flat", {"name": "fp16", "init_scale": 1024}, 4e-3),
    ]
    results = on_ranks(2, lambda: [trained(ENGINES[name], precision) for name, precision, _ in cases])[0]
    for (actual, state, validated), (_, _, tolerance) in zip(results, cases, strict=True):
        assert [*actual, validated] == pytest.approx([*losses, reference.mean_loss(net, data).item()], abs=tolerance)
        assert_close(state, net.state_dict(), tolerance)

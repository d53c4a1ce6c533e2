"""Budgets in tokens, batch ramps, milestones, the z-loss and bits per byte, against plain loops and plain counting."""

import itertools
import json
import math
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from harness.models.gpt import GPT
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch.nn.functional import cross_entropy

import harness
from harness import Refusal, Trainer
from harness.config.schema import BatchSizes
from harness.data import mixture, tokenizers
from harness.data.loading.order import Position, SampleOrder
from harness.tasks.deferred_logits import SMALLEST_VOCABULARY, DeferredLogits
from tests import reference, toys
from tests.data.shards import sentences
from tests.parallel import cases
from tests.pretrained import tiny
from tests.running import (
    ENGINES,
    TOY,
    Command,
    assert_close,
    cli,
    logged,
    on_ranks,
    refused,
    resume,
    steps_saved,
    stored,
    summary,
    train,
)

SOURCES = {"web": {"path": "web.txt", "weight": 3}, "code": {"path": "code.txt", "weight": 1}}


class KillsOnce:
    def on_step_end(self, trainer, stats):
        if stats.step == 6 and trainer.world_size == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def curve(folder, tag):
    events = EventAccumulator(str(Path(folder, "tensorboard")), purge_orphaned_data=False).Reload()
    return [event.step for event in events.Scalars(tag)]


def test_a_llama_pretrains_to_a_budget_is_killed_and_equals_a_plain_loop():
    model = tiny.language_model(vocab_size=SMALLEST_VOCABULARY, chat=None).train()
    for name in SOURCES:
        Path(f"{name}.txt").write_text("\n\n".join(sentences(150, name)))
    job = ["train", "model=hf_causal_lm", "model.name=base", "task=causal_lm", "task.z_loss=0.01", "data=mixture"]
    job += [f"data.sources.{name}.{key}={value}" for name, source in SOURCES.items() for key, value in source.items()]
    job += ["data.seq_len=16", "data.val_fraction=0.1", "trainer.shuffle=false", "trainer.batch_size=2"]
    job += [
        "trainer.batch_ramp={3:3,6:5}",
        "trainer.max_tokens=600",
        "trainer.val_every_tokens=250",
        "trainer.log_every=1",
    ]
    job += [
        "scheduler=cosine",
        "scheduler.warmup_tokens=100",
        "optimizer=sgd",
        "optimizer.lr=0.1",
        "optimizer.momentum=0.9",
    ]
    job += [
        "optimizer.weight_decay=0.1",
        "checkpoint.every_tokens=150",
        "checkpoint.asynchronous=false",
        "launch.threads=1",
    ]
    job += [f"+callbacks.kill._target_={__name__}.KillsOnce", "loader.workers=0", "hydra.run.dir=run"]
    assert Command(*job, "launch.nproc=2").finish() != 0 and steps_saved("run") == [4]
    resume("run", "launch.nproc=3", "engine=fairscale")

    data = mixture.mixture(SOURCES, "train", tokenizer="base", seq_len=16, val_fraction=0.1)
    optimizer, samples, tokens, expected = reference.optimizer_of(model), iter(data), 0, []
    for step in itertools.count(1):
        size = 2 if step < 3 else 3 if step < 6 else 5
        inputs, targets = torch.utils.data.default_collate(list(itertools.islice(samples, size)))
        decayed = (1 + math.cos(math.pi * (tokens - 100) / 500)) / 2
        lr = 0.1 * (min(1, (tokens + inputs.numel()) / 100) if tokens < 100 else decayed)
        logits = model(inputs).logits.flatten(0, 1)
        z_loss = 0.01 * logits.logsumexp(1).square().mean()
        (loss := cross_entropy(logits, targets.flatten()) + z_loss).backward()
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step(), optimizer.zero_grad()
        tokens += inputs.numel()
        expected.append({"loss": loss.item(), "z_loss": z_loss.item(), "lr": lr, "tokens": tokens, "batch_size": size})
        if tokens >= 600:
            break
    for name in expected[0]:
        values = [value for _, value in logged("run", f"train/{name}")]
        assert values == pytest.approx([row[name] for row in expected], abs=1e-5), name
    assert_close(stored("run")["model"], model.state_dict())
    assert [step for step, _ in logged("run", "val/web/bits_per_byte")] == [6, 9, 10]
    assert curve("run", "by_tokens/train/loss") == [row["tokens"] for row in expected]
    assert curve("run", "by_tokens/val/loss") == [expected[step - 1]["tokens"] for step in (6, 9, 10)]


@given(
    st.integers(9, 40),
    st.dictionaries(st.integers(0, 12), st.integers(1, 9), max_size=4),
    st.booleans(),
    st.integers(0, 20),
)
def test_a_ramp_takes_each_sample_once_and_resumes_anywhere(length, ramp, drop_last, cut):
    order = SampleOrder(length, sizes := BatchSizes(4, ramp), 0, True, drop_last)
    batches = list(itertools.takewhile(lambda batch: batch[0] < 3, order.batches(Position())))
    for epoch in range(3):
        own = [(step, indices) for step, (number, indices, _) in enumerate(batches, 1) if number == epoch]
        seen = [index for _, indices in own for index in indices]
        assert len(set(seen)) == len(seen) and all(len(indices) == sizes.at(step) for step, indices in own[:-1])
        assert length - len(seen) < (sizes.at(own[-1][0] + 1) if drop_last else 1)
    cut = min(cut, len(batches) - 1)
    position = batches[cut][2]
    assert list(itertools.islice(order.batches(position, cut + 2), len(batches) - cut - 1)) == batches[cut + 1 :]
    assert order.steps_until(Position(), 3) == len(batches)
    assert order.steps_until(position, 3, cut + 2) == len(batches) - cut - 1


@pytest.mark.parametrize(
    "data", [toys.Tokens(), toys.Stream(), toys.Stream(counts=[12, 11])], ids=["map", "shared", "own"]
)
def test_a_ramp_resumes_exactly_for_each_kind_of_data(data):
    def fit(folder, **settings):
        limits = {"batch_size": 2, "batch_ramp": {2: 3, 4: 5}, "max_steps": 9, "log_every": 1}
        job = Trainer(
            toys.Lm, "causal_lm", trainer=limits, folder=folder, checkpoint={"every": 1, "keep": 9}, **settings
        )
        job.fit(data)
        return job.state_dict(), job.tokens

    def run():
        return [fit("whole"), *(fit(f"from-{step}", resume=f"whole/checkpoints/step-{step:08d}") for step in (3, 4))]

    whole, *resumed = on_ranks(2, run)[0]
    torch.testing.assert_close(resumed, [whole] * 2, rtol=0, atol=0)
    sizes = [size for _, size in logged("whole", "train/batch_size")]
    assert sizes[:5] == [2, 3, 3, 5, 5] and whole[1] == 6 * sum(sizes)


@pytest.mark.parametrize(
    "scheduler",
    [
        {"name": "cosine", "warmup_steps": 3},
        {"name": "linear", "warmup_ratio": 0.2, "min_ratio": 0.1},
        {"name": "wsd", "warmup_steps": 2, "decay_ratio": 0.4, "final_weight_decay": 0.5},
    ],
    ids=lambda scheduler: scheduler["name"],
)
def test_with_equal_batches_a_budget_gives_the_schedule_of_as_many_steps(scheduler):
    def rates(**limits):
        job = Trainer(toys.Lm, "causal_lm", reference.adamw, scheduler=scheduler, trainer={"batch_size": 4} | limits)
        batches, found = job.batches(toys.Tokens()), []
        while not job.should_stop:
            found.append(job.step(next(batches)).lr)
        return found, job.state_dict()

    limits = [{"max_steps": 10}, {"max_tokens": 240}]
    limits += [{"max_tokens": 240, "max_steps": 50}, {"max_tokens": 10**6, "max_steps": 10}]
    by_steps, *others = on_ranks(1, lambda: [rates(**limit) for limit in limits])[0]
    torch.testing.assert_close(others[0], by_steps)
    assert others[1][0] == pytest.approx(by_steps[0]) and others[2][0] == pytest.approx(by_steps[0])


def test_each_validation_is_plotted_against_the_tokens():
    train("run", "trainer.max_steps=6", "trainer.val_every=3", "trainer.log_every=5", "launch.nproc=1")
    assert curve("run", "by_tokens/val/loss") == [dict(logged("run", "train/tokens"))[step] for step in (3, 6)]


def test_milestones_stay_and_a_cool_down_branches_from_one():
    train(
        "run", "trainer.max_steps=9", "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.keep_every=4", "~data.val"
    )
    assert steps_saved("run") == [4, 8, 9]
    resume("run", "trainer.max_steps=13", "checkpoint.keep_every=null", "launch.nproc=1")
    assert steps_saved("run") == [4, 8, 13]
    branch = ["train", "resume=run/checkpoints/step-00000004", "hydra.run.dir=cool", "launch.nproc=1", "scheduler=wsd"]
    cli(*branch, "trainer.max_steps=null", "trainer.max_tokens=240", "scheduler.decay_tokens=120")
    assert [lr for _, lr in logged("cool", "train/lr")] == pytest.approx([0.01] * 5 + [0.0075, 0.005, 0.0025])
    assert steps_saved("run") == [4, 8, 13]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.batch_ramp=[2,4]"], "Map steps to batch sizes"),
        (["trainer.batch_ramp={3:99}"], "fewer than one batch of 99"),
        (["trainer.max_tokens=99", "scheduler=onecycle"], "cannot follow tokens"),
        (["trainer.max_tokens=99", "scheduler=wsd", "scheduler.decay_steps=2"], "scheduler.decay_tokens"),
        (["scheduler=wsd", "scheduler.decay_tokens=2"], "Set trainer.max_tokens"),
        (["trainer.max_tokens=99", "task=classification"], "does not count tokens"),
        (["task.z_loss=-1"], "task.z_loss must be at least 0"),
    ],
)
def test_settings_that_cannot_be_honoured(overrides, message):
    assert message in refused("train", *TOY, "launch.nproc=1", *overrides)


def test_a_run_that_never_counted_its_tokens_cannot_go_by_them():
    def run():
        job = Trainer(toys.Lm, "causal_lm", trainer={"batch_size": 4})
        job.step(next(job.batches(toys.Tokens())), loss=lambda model, batch: model(batch[0]).square().mean())
        with pytest.raises(Refusal, match="have not counted them"):
            Trainer(toys.Lm, "causal_lm", trainer={"max_tokens": 99}, resume=job.save("saved")).fit(toys.Tokens())

    on_ranks(1, run)


class Weighted:
    """A task of the user's, which weighs each token by its position."""

    counts_tokens = True

    def count(self, batch):
        return int((batch[1] != -100).sum())

    def loss(self, model, batch):
        losses = harness.token_losses(model, *batch, z_loss=0.1)
        return (losses * torch.arange(losses.shape[1], device=losses.device)).sum() / (batch[1] != -100).sum()


def weighted_loss(model, samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    logits = cases.logits_of(model, inputs)
    losses = cross_entropy(logits.mT, targets, reduction="none") + 0.1 * logits.logsumexp(2).square() * (
        targets != -100
    )
    return (losses * torch.arange(losses.shape[1])).sum() / (targets != -100).sum()


def z_loss_of(model, samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return (
        cases.plain_loss(model, samples)
        + 0.1 * cases.logits_of(model, inputs).logsumexp(2)[targets != -100].square().mean()
    )


def the_chunked_head_trains_as_whole_logits(engines, tolerance=2e-5):
    model = partial(GPT, SMALLEST_VOCABULARY, 16, 1, 8, 2)
    z_task = {"_target_": "harness.tasks.causal_lm.CausalLM", "z_loss": 0.1}
    for engine, (task, loss_of) in itertools.product(engines, ((Weighted(), weighted_loss), (z_task, z_loss_of))):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(DeferredLogits, "tensor", property(lambda _: pytest.fail("the logits were materialized")))
            job = cases.trainer(model, engine, task, reference.sgd, precision="fp32", trainer={"max_tokens": 10**6})
            twin = cases.plain_twin(model, job)
            stats = [value for step in cases.train_to(job, 2) for value in (step.loss, step.grad_norm)]
        torch.testing.assert_close(stats, cases.plain_steps(twin, 2, None, reference.sgd, loss_of), rtol=1e-4, atol=0)
        assert_close(job.state_dict(), twin.state_dict(), tolerance)
        assert job.tokens == (int((cases.Texts().labels[:10] != -100).sum()) if loss_of is weighted_loss else 110)


def test_the_z_loss_and_a_users_task_in_the_chunked_head():
    on_ranks(
        2,
        the_chunked_head_trains_as_whole_logits,
        [*map(ENGINES.get, ("fairscale-flat", "fsdp2-native")), {"tp_size": 2}, {"cp_size": 2}],
    )


TEXT = "the cat sees a dög, 猫 and\n\na red  fish"


def sentencepiece(folder):
    core = Tokenizer(models.BPE(byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    core.train_from_iterator([" ".join(tiny.WORDS)], trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    content = json.loads(core.to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(content)), eos_token="</s>"
    )
    made.save_pretrained(folder)


def wordpiece(folder):
    core = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    core.train_from_iterator(
        [TEXT], trainers.WordPieceTrainer(vocab_size=40, special_tokens=["[UNK]"], show_progress=False)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]").save_pretrained(folder)


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece, wordpiece])
def test_the_tokens_of_a_text_add_up_to_its_bytes(make):
    make("coder")
    coder = tokenizers.HubTokenizer("coder")
    kept = " " + " ".join(TEXT.split()) if make is wordpiece else TEXT
    assert coder.token_bytes[coder.encode([TEXT])[0]].sum() == len(kept.encode())


def test_bits_per_byte_are_the_files_own():
    model, coder = tiny.language_model(chat=None), transformers.AutoTokenizer.from_pretrained("base")
    Path("a.txt").write_text(TEXT)
    job = ["train", "model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=text", "data.path=a.txt"]
    Path("b.txt").write_text(TEXT)
    cli(
        *job,
        "data.val_path=b.txt",
        "data.seq_len=4",
        "trainer.batch_size=2",
        "trainer.max_steps=1",
        "optimizer.lr=0",
        "hydra.run.dir=run",
    )
    tokens = torch.tensor([*coder(TEXT).input_ids, coder.eos_token_id])
    windows = [tokens[start : start + 5] for start in range(0, len(tokens) - 1, 4)]
    nats = sum(cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum").item() for row in windows)
    predicted = len(TEXT.encode()) - len(coder.decode(tokens[:1])) + 1  # The first token is no target, and the end is.
    assert summary("run")["metrics"]["val/bits_per_byte"] == pytest.approx(nats / math.log(2) / predicted)

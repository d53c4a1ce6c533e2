"""The native schedule as `auto` takes it: standard models on torch's own classes, with no negotiation or patch."""

import collections
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from harness.models.cnn import CNN
from harness.models.gpt import GPT
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness import Refusal, Trainer
from harness.distributed.negotiation import Machine
from harness.distributed.store import StoreClient
from harness.engines.layout import Layout
from harness.engines.native import static
from harness.training.trainer import CommandTrainer, components_of
from tests import reference, toys
from tests.engines.test_equivalence import STEPS, check, expect
from tests.pretrained import tiny
from tests.running import NATIVE, TOY, assert_close, cli, logged, on_ranks, refused, stored, summary, train

SMALL_GPT = partial(GPT, 11, 6, 2, 10, 2)
GPT_FLAGS = ["model._target_=harness.models.gpt.GPT", "+model.vocab_size=11", "+model.seq_len=6"]
GPT_FLAGS += ["+model.layers=2", "+model.width=10", "+model.heads=2"]
FP16 = {"name": "fp16", "init_scale": 1024}


def command_trainer(engine, model=SMALL_GPT, task="causal_lm", trainer=None, **settings):
    """A Trainer as a command makes it, so that `auto` goes by the model alone."""
    limits = {"batch_size": 7, "shuffle": False, "clip_norm": 0.5} | (trainer or {})
    job = CommandTrainer(model, task, reference.sgd, engine=engine, trainer=limits, **{"precision": "fp32"} | settings)
    assert components_of(job).engine.schedule == "native" and components_of(job).engine.is_static
    return job


def run(engine, init=None, **settings):
    job = command_trainer(engine, init={"weights": "start.safetensors"} | (init or {}), **settings)
    stats = []
    for batch in itertools.islice(job.batches(toys.Tokens()), STEPS):
        stats.append(job.step(batch))
        job.validate(toys.Tokens(3))
    return [step.loss for step in stats], [step.grad_norm for step in stats], job.state_dict()


ACCUMULATED = {"micro_batch_size": 1}


@pytest.mark.usually("1", "3")
@pytest.mark.parametrize("nproc", [1, 2, 3])
def test_every_option_gives_plain_pytorchs_result(nproc):
    expected = expect(reference.sgd, SMALL_GPT)
    options = [{}, {"cpu_offload": True}, {"sharding": "grad_op"}, {"activation_checkpointing": True}, {"wrap": []}]
    engines = [
        *({"name": "fsdp2"} | option for option in options),
        "ddp",
        {"name": "ddp", "activation_checkpointing": True},
    ]

    def all_runs():
        for engine in engines:
            check(run(engine, trainer=ACCUMULATED), expected)
        for engine in ("fsdp2", "ddp"):
            check(run(engine, init={"mode": "meta"}), expected)
            check(run(engine, precision=FP16, trainer=ACCUMULATED), expected, 4e-3)
            check(run(engine, precision="bf16"), expected, 5e-2)

    on_ranks(nproc, all_runs)


def test_hybrid_sharding_all_reduces_in_a_steps_last_micro_batch_only():
    expected = expect(reference.sgd, SMALL_GPT)

    def across_groups(engine, micro_batch_size):
        """The elements that one step all-reduces between the two groups of ranks."""
        job = CommandTrainer(SMALL_GPT, "causal_lm", engine=engine, trainer={"micro_batch_size": micro_batch_size})
        batches, sent, all_reduce = job.batches(toys.Tokens(64)), [], dist.all_reduce

        def counting(tensor, *args, group=None, **kwargs):
            sent.append(tensor.numel() * (group is not None and group.size() == 2))
            return all_reduce(tensor, *args, group=group, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("harness.engines.on_demand.fsdp2._SMALL_MODEL", 0)
            patch.setattr(dist, "all_reduce", counting)
            job.step(next(batches))
        return sum(sent)

    def all_runs():
        hybrid = {"sharding": "hybrid", "shard_size": 2}
        check(run(hybrid, trainer=ACCUMULATED), expected)
        check(run(hybrid | {"cpu_offload": True}, trainer=ACCUMULATED, precision=FP16), expected, 4e-3)
        for engine in ({}, {"schedule": "on_demand"}, {"name": "fsdp1"}):
            assert 0 < across_groups(hybrid | engine, 4) <= across_groups(hybrid | engine, None), engine

    on_ranks(4, all_runs)


@pytest.mark.parametrize("engine", ["fsdp2", "ddp"])
def test_parameters_that_are_frozen_or_begin_to_train_later(engine):
    """FSDP2 fixes a group's types at its first forward, when the first block has nothing to train."""
    rules = [{"match": ["blocks.0"], "start_step": 3}]
    settings = {"param_groups": rules, "trainer": {"freeze": ["blocks.1.mlp", "positions"]}, "precision": "bf16"}

    def both():
        job = Trainer(SMALL_GPT, "causal_lm", reference.sgd, engine=engine, **settings)
        native = command_trainer(engine, **settings | {"trainer": settings["trainer"] | {"clip_norm": None}})
        first, batch = native.state_dict(), next(native.batches(toys.Tokens())).parts[0].data
        moved = []
        for _ in range(4):
            job.step(batch), native.step(batch)
            moved.append({name for name, tensor in native.state_dict().items() if not torch.equal(tensor, first[name])})
        assert_close(native.state_dict(), job.state_dict(), 3e-2)
        return moved

    moved = on_ranks(2, both)[0]
    assert ["blocks.0.mlp.0.weight" in names for names in moved] == [False, False, True, True]
    assert "blocks.1.attention.out.weight" in moved[0] and not {"positions.weight", "blocks.1.mlp.0.weight"} & moved[3]


def batchnorm_stays_in_fp32():
    def losses(precision):
        job, seen = command_trainer("fsdp2", partial(CNN, 3, 1, (4, 4)), "classification", precision=precision), []
        block = job.model.blocks[0]
        block.norm.register_forward_pre_hook(lambda norm, _: seen.append((block.conv.weight.dtype, norm.weight.dtype)))
        stats = [job.step(batch).loss for batch in itertools.islice(job.batches(toys.Images()), 3)]
        return stats, set(seen), block.norm.running_var.dtype

    full, half = losses("fp32"), losses("bf16")
    assert half[0] == pytest.approx(full[0], abs=3e-2) and half[0] != full[0]
    assert half[1:] == ({(torch.bfloat16, torch.float32)}, torch.float32)


def test_batchnorm_has_fp32_weights_and_statistics_in_half_precision():
    on_ranks(2, batchnorm_stays_in_fp32)


def test_it_runs_on_torchs_own_classes_patches_nothing_and_never_negotiates():
    def torchs_names():
        hooks = torch.autograd.graph.saved_tensors_hooks
        return dict(vars(dist.ProcessGroup)), hooks.__enter__, torch.autograd.graph.disable_saved_tensors_hooks

    def observe(engine):
        job, seen, requests = command_trainer(engine, trainer=ACCUMULATED), [], collections.Counter()
        layer, before = job.model.blocks[0].mlp[0], torchs_names()
        layer.register_forward_pre_hook(lambda *_: seen.append((type(layer.weight), torchs_names() == before)))
        batches = job.batches(toys.Tokens())
        job.step(next(batches)), job.validate(toys.Tokens(2))

        def count_requests(action):
            """With no pipes, as between machines."""
            requests.clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(components_of(job).engine.world.negotiator, "_machine", Machine((job.rank,)))
                patch.setattr(StoreClient, "count", lambda *given: requests.update("n") or count(*given))
                action()
            return requests["n"]

        count = StoreClient.count
        assert count_requests(lambda: job.step(next(batches))) == 0
        assert count_requests(lambda: job.validate(toys.Tokens(2))) == count_requests(
            lambda: job.validate(toys.Tokens(20))
        )
        assert set(seen) == {(nn.Parameter, True)}
        return type(layer.weight), isinstance(job.model.blocks[0], FSDPModule), type(components_of(job).engine.root)

    def both():
        assert observe("fsdp2")[:2] == (DTensor, True)
        assert observe("ddp") == (nn.Parameter, False, DistributedDataParallel)

    on_ranks(2, both)


@pytest.mark.parametrize("fault", ["order", "weight", "unused"])
def test_the_cheap_guards_stay_on_for_a_static_model(fault):
    def faulty():
        job = command_trainer("fsdp2")
        batches, blocks = job.batches(toys.Tokens()), job.model.blocks
        job.step(next(batches))
        if fault == "order":
            blocks.forward = lambda x: blocks[0](blocks[1](x))
        elif fault == "weight":
            blocks[0].mlp[0].register_forward_pre_hook(
                lambda layer, inputs: (inputs, layer.weight.detach().clamp_(-1, 1))[0]
            )
        else:
            blocks[0].mlp.forward = lambda x: x
        job.step(next(batches))

    message = {"order": "runs blocks.1 where", "weight": "mlp.0.weight is changed", "unused": "in some steps only"}
    with pytest.raises(Refusal, match=f"(?s){message[fault]}.*on_demand"):
        on_ranks(2, faulty)


@pytest.mark.parametrize("engine", NATIVE)
def test_an_error_in_the_loss_leaves_the_engine_usable(engine):
    expected = expect(reference.sgd, SMALL_GPT)

    def recovers():
        limits = {"batch_size": 7, "shuffle": False, "clip_norm": 0.5}
        settings = {"engine": NATIVE[engine], "trainer": limits, "init": {"weights": "start.safetensors"}}
        job = Trainer(SMALL_GPT, "causal_lm", reference.sgd, **settings)
        for step, batch in enumerate(itertools.islice(job.batches(toys.Tokens()), STEPS)):
            if step == 2:
                with pytest.raises(RuntimeError, match="normalized_shape"):
                    job.step(batch, loss=lambda model, _: model.blocks[0](model.tokens.weight.T[None]))
                job.save("after-the-error")
            job.step(batch)
        return job.state_dict()

    assert_close(on_ranks(1, recovers)[0], expected[2])


@pytest.mark.parametrize("engine", NATIVE)
def test_generation_with_a_cache_and_replies_of_different_lengths(engine):
    model = tiny.language_model().eval()
    prompts = [torch.tensor([[5, 6, 7]]), torch.tensor([[9, 8]])]
    first_tokens = [int(model(prompt).logits[0, -1].argmax()) for prompt in prompts]
    settings = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": first_tokens[0], "pad_token_id": 0}
    expected = [model.generate(prompt, **settings).tolist() for prompt in prompts]
    assert [len(reply[0]) for reply in expected] == [4, 7]

    def generate():
        job = Trainer({"_target_": "harness.models.hf.causal_lm", "name": "base"}, "causal_lm", engine=NATIVE[engine])
        return [job.run(lambda model: model.generate(prompts[job.rank], **settings)).tolist() for _ in range(2)]

    assert on_ranks(2, generate) == [[reply, reply] for reply in expected]


def llama(**settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes, **settings))


def opt(layerdrop):
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.OPTForCausalLM(transformers.OPTConfig(vocab_size=9, layerdrop=layerdrop, **sizes))


def changed(model, change):
    change(model)
    return model


@pytest.mark.parametrize(
    ("build", "obstacle"),
    [
        (SMALL_GPT, None),
        (llama, None),
        (partial(opt, 0.0), None),
        (partial(opt, 0.1), "skips layers at random"),
        (toys.Lm, "Lm is not a class"),
        (lambda: type("Mine", (GPT,), {})(11, 6, 2, 10, 2), "Mine is not a class"),
        (lambda: changed(llama(), lambda model: model.model.layers.append(toys.Block(8))), "layers.2 is a Block"),
        (lambda: changed(llama(), lambda model: model.lm_head.register_forward_hook(print)), "lm_head has a hook"),
        (
            lambda: changed(llama(), lambda model: model.lm_head.weight.register_hook(print)),
            "lm_head.weight has a hook",
        ),
        (lambda: changed(llama(), lambda model: setattr(model.model.norm, "forward", abs)), "code of your own"),
        (
            lambda: changed(llama(), lambda model: setattr(model.model.layers[0], "gradient_checkpointing", True)),
            "checkpointing",
        ),
        (lambda: changed(llama(), lambda model: setattr(model, "rows", model.lm_head.weight.data[:2])), "a view"),
        (lambda: changed(llama(), lambda model: setattr(model.model.embed_tokens, "max_norm", 1.0)), "renormalises"),
        (lambda: changed(llama(), lambda model: nn.utils.parametrizations.weight_norm(model.lm_head)), "lm_head "),
    ],
)
def test_which_models_are_known_to_be_static(build, obstacle):
    found = static.why_not_static(Layout(build(), None))
    assert found is None if obstacle is None else obstacle in found, found


def test_a_published_class_that_the_user_has_patched_is_not_static(monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    assert "code of your own" in static.why_not_static(Layout(llama(), None))


class Clamping:
    def on_step_end(self, trainer, stats):
        trainer.model.head.weight.data.clamp_(-0.01, 0.01)


@pytest.mark.parametrize(
    ("flags", "schedule", "reason"),
    [
        (["+callbacks=norms"], "native", "known to be static"),
        ([f"+callbacks.mine._target_={__name__}.Clamping"], "on_demand", "callbacks.mine is your own"),
        (["task._target_=tests.test_released.WithTemperature"], "on_demand", "the task is your own"),
        (["engine.wrap=[Block,Embedding]"], "on_demand", "engine.wrap"),
        (["engine.schedule=on_demand"], "on_demand", "as set"),
        (["engine=fairscale"], "on_demand", "fairscale has no other"),
    ],
    ids=["built-in", "callback", "task", "wrap", "set", "fairscale"],
)
def test_the_start_up_lines_and_the_summary_say_which_schedule_runs_and_why(flags, schedule, reason):
    output = train("run", *GPT_FLAGS, *flags, "trainer.max_steps=1", "launch.nproc=1")
    [line] = [line for line in output.splitlines() if "schedule=" in line]
    assert f"schedule={schedule}, " in line and reason in line and summary("run")["schedule"] == schedule
    assert schedule == "on_demand" or not ("note:" in output or "warning" in output.lower()), output


def test_a_script_may_do_anything_with_its_model_and_so_runs_on_demand():
    assert on_ranks(1, lambda: components_of(Trainer(SMALL_GPT, "causal_lm")).engine.schedule) == ["on_demand"]


def test_the_engines_that_have_no_native_schedule_refuse_it():
    for engine in ("fsdp1", "fairscale"):
        assert "Use engine=fsdp2 or engine=ddp" in refused("train", *TOY, f"engine={engine}", "engine.schedule=native")


def test_a_run_goes_native_then_fairscale_then_native_and_evaluates_to_its_logged_number():
    settings = [*GPT_FLAGS, "trainer.ema_decay=0.5", "optimizer=sgd", "trainer.micro_batch_size=2"]
    train("whole", *settings)
    for steps, flags, schedule in (
        (2, [], "native"),
        (4, ["engine=fairscale", "launch.nproc=3"], "on_demand"),
        (6, ["engine=fsdp2", "launch.nproc=2"], "native"),
    ):
        train("parts", *settings, *flags, f"trainer.max_steps={steps}", "resume=auto")
        assert summary("parts")["schedule"] == schedule
    for part in ("model", "optimizer", "ema"):
        assert_close(stored("parts")[part], stored("whole")[part], 1e-6)
    assert logged("parts", "train/loss") == [
        (at, pytest.approx(value, abs=1e-6)) for at, value in logged("whole", "train/loss")
    ]
    cli("eval", "checkpoint=parts", "hydra.run.dir=eval")
    assert summary("eval")["schedule"] == "native" and summary("eval")["metrics"] == summary("parts")["metrics"]


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ["fsdp2", "ddp"])
def test_a_resume_is_exact_to_the_bit_and_verify_passes(engine):
    settings = [*GPT_FLAGS, "+model.dropout=0.2", "precision=fp16", f"engine={engine}", "trainer.micro_batch_size=2"]
    train("whole", *settings, "checkpoint.every=3", "checkpoint.keep=9")
    train("resumed", *settings, "resume=whole/checkpoints/step-00000003")
    for part in ("model", "optimizer"):
        assert_close(stored("resumed")[part], stored("whole")[part], 0)
    output = cli("verify", *TOY, *settings, "precision.init_scale=64")
    assert "schedule=native" in output and "PASS" in output


def test_eval_keeps_to_the_schedule_that_gave_the_logged_number():
    train("run", *GPT_FLAGS, "precision=bf16", f"+callbacks.mine._target_={__name__}.Clamping")
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["schedule"] == "on_demand" and summary("eval")["metrics"] == summary("run")["metrics"]

"""Every engine gives the result of a plain PyTorch loop."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn

from harness import Refusal, Trainer
from harness.config.schema import EngineConfig
from harness.engines import support
from harness.engines.on_demand.fsdp2 import Fsdp2
from harness.training.trainer import components_of
from tests import reference, toys
from tests.running import ENGINES, SHARDED, assert_close, on_ranks

STEPS = 6


def run(engine, optimizer=reference.adamw, model=toys.Lm, data=toys.Tokens, precision="fp32", **trainer):
    settings = {"batch_size": 7, "shuffle": False, "clip_norm": 0.5} | trainer
    job = Trainer(
        model,
        "causal_lm",
        optimizer,
        engine=engine,
        precision=precision,
        trainer=settings,
        init={"weights": "start.safetensors"},
    )
    stats = [job.step(batch) for batch in itertools.islice(job.batches(data()), STEPS)]
    return [step.loss for step in stats], [step.grad_norm for step in stats], job.state_dict()


def expect(optimizer=reference.adamw, model=toys.Lm, batch_size=7, drop_last=True, frozen=()):
    net = reference.fresh(model)
    reference.start_weights(net)
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    batches = reference.in_order(toys.Tokens(), batch_size, drop_last)
    losses, norms, _ = reference.train(net, batches, STEPS, optimizer, clip=0.5)
    return losses, norms, net.state_dict()


def check(actual, expected, tolerance=1e-5):
    assert actual[0] == pytest.approx(expected[0], abs=tolerance)
    assert actual[1] == pytest.approx(expected[1], abs=tolerance, rel=tolerance)
    assert_close(actual[2], expected[2], tolerance)


@pytest.mark.usually("fairscale-flat-3", "fairscale-2", "fsdp1-flat-2", "fsdp1-3", "fsdp2-1", "ddp-2", "fsdp2-native-3")
@pytest.mark.parametrize("nproc", [1, 2, 3])
@pytest.mark.parametrize("engine", ENGINES)
def test_fp32_matches_plain_pytorch(engine, nproc):
    """Covers decay groups, global clipping, unequal token counts, ties, 0-d and never-used parameters."""
    expected = expect(), expect(reference.sgd)
    assert min(expected[0][1]) > 0.5, "clipping must bite"

    def both():
        return run(ENGINES[engine]), run(ENGINES[engine], reference.sgd, micro_batch_size=2)

    for results in on_ranks(nproc, both):
        check(results[0], expected[0])
        check(results[1], expected[1])


def test_fairscale_gathers_large_parameters_apart_from_small_ones(monkeypatch):
    monkeypatch.setattr("harness.engines.on_demand.fairscale._LARGE_PARAM", 60)
    sizes, expected = [parameter.numel() for parameter in toys.Lm().blocks[0].parameters()], expect(reference.sgd)
    assert min(sizes) < 50 and max(sizes) > 60
    full, mixed = on_ranks(
        3, lambda: [run(ENGINES["fairscale"], reference.sgd, precision=precision) for precision in ("fp32", "bf16")]
    )[0]
    check(full, expected)
    check(mixed, expected, 3e-2)


class Summed(nn.Module):
    """With `views`, autograd gives the two weights gradients that share memory."""

    def __init__(self, views=True):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.linspace(-1, end, 12).view(3, 4)) for end in (1, 2))
        self.views = views

    def forward(self, inputs):
        weight = self.first.view(12) + self.second.view(12) if self.views else self.first + self.second
        return inputs @ weight.view(4, 3)


@pytest.mark.parametrize("nproc", [1, 2])
def test_gradients_that_share_memory_are_added_up_and_clipped_once(nproc):
    inputs, labels = torch.linspace(-2, 2, 16).view(4, 4), torch.tensor([0, 1, 2, 1])
    plain = Summed(views=False)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for _ in range(3):
        nn.functional.cross_entropy(plain(inputs), labels).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()

    def trained(engine, size):
        settings = {"clip_norm": 0.1, "micro_batch_size": size}
        job = Trainer(Summed, None, partial(torch.optim.SGD, lr=0.5), engine=engine, trainer=settings)
        for _ in range(3):
            job.step((inputs, labels))
        return job.state_dict()

    states = on_ranks(nproc, lambda: [trained(engine, size) for engine in ENGINES.values() for size in (None, 2)])[0]
    for state in states:
        assert_close(state, plain.state_dict(), 1e-6)


@pytest.mark.usually("fairscale-flat-2", "fsdp1-3", "fsdp2-2", "ddp-3")
@pytest.mark.parametrize("nproc", [2, 3])
@pytest.mark.parametrize("engine", ENGINES)
def test_half_precision_is_close_but_really_half(engine, nproc):
    expected = expect(reference.sgd)
    formats = ["bf16", {"name": "fp16", "init_scale": 1024}]
    results = on_ranks(nproc, lambda: [run(ENGINES[engine], reference.sgd, precision=half) for half in formats])[0]
    for result, tolerance in zip(results, (3e-2, 4e-3), strict=True):
        check(result, expected, tolerance)
        assert result[0] != pytest.approx(expected[0], abs=1e-5)
        assert all(tensor.dtype == torch.float32 for tensor in result[2].values())
        assert not torch.equal(result[2]["embed.weight"], result[2]["embed.weight"].half().float())


@pytest.mark.parametrize("sharding", [{}, {"sharding": "hybrid", "shard_size": 2}], ids=["full", "hybrid"])
def test_a_large_model_reduces_in_each_micro_batch_and_a_small_one_in_the_last(sharding, monkeypatch):
    """The result is the same either way, even where the ranks and the micro-batches use different parameters."""
    expected, reduce, calls = expect(reference.sgd, Routed), Fsdp2._reduce, []
    monkeypatch.setattr(Fsdp2, "_reduce", lambda *given: calls.append(1) or reduce(*given))

    def reductions(most_parameters):
        monkeypatch.setattr("harness.engines.on_demand.fsdp2._SMALL_MODEL", most_parameters)
        calls.clear()
        check(run(ENGINES["fsdp2"] | sharding, reference.sgd, Routed, micro_batch_size=1), expected)
        return len(calls) / STEPS

    nproc = 4 if sharding else 2
    assert on_ranks(nproc, lambda: (reductions(10**6), reductions(0)))[0] == (3, 3 * math.ceil(7 / nproc))


@pytest.mark.usually("fairscale-flat", "fsdp2-native")
@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_with_no_samples_stay_in_step(engine):
    expected = expect(batch_size=7, drop_last=False)  # the last batch of an epoch has 2 samples
    check(on_ranks(3, lambda: run(ENGINES[engine], drop_last=False, micro_batch_size=1))[2], expected)


OPTIONS = [
    {"cpu_offload": True},
    {"activation_checkpointing": True},
    {"sharding": "grad_op"},
    {"sharding": "hybrid", "shard_size": 2},
    {"sharding": "grad_op", "cpu_offload": True, "activation_checkpointing": True},
    {"wrap": ["Block", "Linear"]},
    {"wrap": []},
]


@pytest.mark.usually(
    "fairscale-cpu_offload=True",
    "fairscale-sharding=hybrid+shard_size=2",
    "fsdp1-flat-activation_checkpointing=True",
    "fsdp1-flat-sharding=grad_op+cpu_offload=True+activation_checkpointing=True",
    "fsdp2-sharding=grad_op",
    "fsdp2-wrap=[]",
)
@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: "+".join(f"{k}={v}" for k, v in option.items()))
@pytest.mark.parametrize("engine", ENGINES)
def test_memory_options_change_nothing_or_are_refused(engine, option):
    config = ENGINES[engine] | option
    able = support.ENGINES[config["name"]]
    if option.get("sharding", "full") not in able.shardings or (option.get("cpu_offload") and not able.offloads):
        with pytest.raises(Refusal, match="Use engine=fsdp2"):
            support.check(EngineConfig(**config))
        return
    expected = expect(reference.sgd)
    half = {"name": "fp16", "init_scale": 1024}

    def both():
        return [run(config, reference.sgd, precision=precision, micro_batch_size=1) for precision in ("fp32", half)]

    full, mixed = on_ranks(4 if "shard_size" in option else 2, both)[-1]
    check(full, expected)
    check(mixed, expected, 4e-3)


@pytest.mark.usually("fsdp2-native")
@pytest.mark.parametrize("engine", ENGINES)
def test_compile_changes_nothing(engine):
    if engine == "fsdp1-flat":
        with pytest.raises(Refusal, match="engine=fsdp2"):
            support.check(EngineConfig(**ENGINES[engine], compile=True))
        return
    expected = expect(reference.sgd)

    def compiled():
        result = run(ENGINES[engine] | {"compile": True, "activation_checkpointing": True}, reference.sgd)
        counters = torch._dynamo.utils.counters
        return result, counters["stats"]["unique_graphs"], len(counters["graph_break"])

    result, graphs, breaks = on_ranks(2, compiled)[0]
    check(result, expected)
    assert graphs > 0 and breaks == 0


@pytest.mark.usually("fairscale-flat-layers", "fsdp1-flat-units", "fsdp2-layers")
@pytest.mark.parametrize(
    "frozen",
    [("blocks.0.up", "blocks.1.gate"), ("embed", "blocks.0", "temperature", "unused")],
    ids=["layers", "units"],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_frozen_weights_do_not_move(engine, frozen):
    expected, before = expect(frozen=frozen), reference.fresh(toys.Lm).state_dict()
    result = on_ranks(2, lambda: run(ENGINES[engine], freeze=list(frozen), micro_batch_size=2))[0]
    check(result, expected)
    assert all(torch.equal(result[2][name], before[name]) for name in before if name.startswith(frozen))


@pytest.mark.usually("fairscale-flat", "fsdp1", "fsdp2")
@pytest.mark.parametrize("engine", ENGINES)
def test_a_frozen_root_with_tied_weights_on_one_rank(engine):
    frozen = ("embed", "blocks.0", "temperature", "unused")
    expected = expect(frozen=frozen)
    check(on_ranks(1, lambda: run(ENGINES[engine], freeze=list(frozen)))[0], expected)


class Routed(toys.Lm):
    """Which of two equal-sized layers in each block runs depends on the data, so on the rank."""

    class Fork(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(7, 7), nn.Linear(7, 7)

        def forward(self, x, rare):
            return torch.stack([(self.left if r else self.right)(row) for row, r in zip(x, rare, strict=True)])

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([self.Fork(), self.Fork()])

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, (tokens[:, 0] < 2).tolist())
        return self.head(x)


class Skipping(toys.Lm):
    """Never runs its second block."""

    def forward(self, tokens):
        return self.head(self.blocks[0](self.embed(tokens)))


class Reentrant(toys.Lm):
    def forward(self, tokens):
        x = torch.utils.checkpoint.checkpoint(self.blocks[0].up, self.embed(tokens), use_reentrant=True)
        return self.head(x[..., :7])


class Recurrent(toys.Lm):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRU(7, 7, batch_first=True)

    def forward(self, tokens):
        return self.head(self.memory(self.embed(tokens))[0])


class MaxNorm(toys.Lm):
    def forward(self, tokens):
        self.embed.weight.data = self.embed.weight.data.clamp(-1, 1)
        return super().forward(tokens)


def test_a_model_that_assigns_to_its_weights_under_ddp():
    expected = expect(model=MaxNorm)
    check(on_ranks(2, lambda: run(ENGINES["ddp"], model=MaxNorm))[0], expected)


@pytest.mark.usually(
    "fairscale-Skipping", "fsdp1-flat-Recurrent", "fsdp2-Routed", "ddp-Skipping", "fsdp2-native-Routed"
)
@pytest.mark.parametrize("model", [Routed, Skipping, Recurrent])
@pytest.mark.parametrize("engine", ENGINES)
def test_parameters_used_on_some_ranks_or_none(engine, model):
    expected = expect(model=model)
    check(on_ranks(3, lambda: run(ENGINES[engine], model=model))[0], expected)


def test_parameters_hidden_by_reentrant_checkpointing_still_train():
    expected = expect(reference.sgd, model=Reentrant)
    check(on_ranks(2, run, {"name": "fsdp2", "wrap": []}, reference.sgd, Reentrant)[0], expected)


@pytest.mark.usually("fairscale-flat-2", "fsdp1-3", "fsdp2-3", "fsdp2-native-2")
@pytest.mark.parametrize("nproc", [2, 3])
@pytest.mark.parametrize("engine", ENGINES)
def test_each_rank_holds_only_its_shard(engine, nproc):
    def wide():
        return nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.Tanh()) for _ in range(3)))

    def held():
        job = Trainer(wide, engine=ENGINES[engine])
        job.step((torch.randn(2, 96), torch.tensor([0, 1])))
        parts = components_of(job)
        local = [getattr(parameter, "_local_tensor", parameter) for parameter in parts.engine.root.parameters()]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}
        states = [state["exp_avg"].nbytes for state in parts.loop.updater.optimizer.optimizers[0].inner.state.values()]
        return sum(storages.values()), sum(states)

    shard_bytes = 4 * 3 * 97 * 96 / (nproc if engine in SHARDED else 1)
    for weights, state in on_ranks(nproc, held):
        assert math.isclose(weights, shard_bytes, rel_tol=0.02) and math.isclose(state, shard_bytes, rel_tol=0.02)


@pytest.mark.parametrize("engine", ["fairscale", "fsdp1"])
def test_flatten_parameters_switches_the_real_class(engine):
    def kinds(flatten):
        root = components_of(Trainer(toys.Lm, engine={"name": engine, "flatten_parameters": flatten})).engine.root
        wrappers = [module for module in root.modules() if type(module) is type(root)]
        bases = [kind.__module__ for kind in type(root).__mro__ if kind.__name__ == "FullyShardedDataParallel"]
        return bases[0].split(".")[0], len(wrappers), len(list(root.parameters()))

    package, count = "fairscale" if engine == "fairscale" else "torch", len(list(toys.Lm().parameters()))
    assert on_ranks(2, lambda: (kinds(True), kinds(False)))[0] == ((package, 3, 3), (package, 3, count))

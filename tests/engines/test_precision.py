import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from harness import HarnessError, Trainer
from harness.engines import unsharded
from harness.engines.transforms import emulation
from harness.training.trainer import components_of
from tests import reference, toys
from tests.running import ENGINES, assert_close, logged, on_ranks, train

SCALERS = [*ENGINES.values(), *({**ENGINES[name], "scaler": "fairscale"} for name in ("fairscale", "fairscale-flat"))]
SCALERS.append({"name": "fairscale", "scaler": "fairscale", "cpu_offload": True})


class Overflowing(toys.Lm):
    """At its second forward, on rank 1, one element of one gradient is infinite."""

    calls = 0

    def forward(self, tokens):
        self.calls += 1
        row = self.embed.weight[0, 0]
        if self.calls == 2 and dist.get_rank() == 1:
            row.register_hook(lambda gradient: gradient + torch.inf)
        return super().forward(tokens) + 0 * row


@pytest.mark.usually("fairscale-True", "fsdp1-False", "fsdp2", "fairscale-False-fairscale")
@pytest.mark.parametrize("engine", SCALERS, ids=lambda engine: "-".join(map(str, engine.values())))
def test_an_overflow_on_one_rank_skips_the_step_on_all(engine):
    def run():
        job = Trainer(
            Overflowing,
            "causal_lm",
            engine=engine,
            precision={"name": "fp16", "init_scale": 256, "growth_interval": 2},
            scheduler={"warmup_steps": 10},
            trainer={"batch_size": 6},
        )
        history = []
        for batch in itertools.islice(job.batches(toys.Tokens()), 5):
            stats = job.step(batch)
            history.append((stats.skipped, stats.loss_scale, round(stats.lr * 1e4), job.state_dict()))
        job.save("saved")
        scaler = components_of(job).loop.updater.scaler
        return history, [kind.__module__.split(".")[0] for kind in type(scaler).__mro__ if "Sharded" in kind.__name__]

    for history, packages in on_ranks(3, run):
        assert [step[:3] for step in history] == [
            (False, 256, 1),
            (True, 256, 2),
            (False, 128, 2),
            (False, 128, 3),
            (False, 256, 4),
        ]
        assert_close(history[1][3], history[0][3], 0)
        assert not torch.equal(history[2][3]["embed.weight"], history[1][3]["embed.weight"])
        assert packages == [engine.get("scaler", "torch")]


@pytest.mark.usually("fairscale-True", "fsdp2", "fairscale-False-fairscale")
@pytest.mark.parametrize("engine", SCALERS[:-1], ids=lambda engine: "-".join(map(str, engine.values())))
def test_a_rank_that_owns_no_gradient_steps_in_time(engine):
    def run():
        half = {"name": "fp16", "init_scale": 8}
        job = Trainer(lambda: nn.Linear(1, 2, bias=False), engine=engine, precision=half, trainer={"clip_norm": 1})
        return [job.step((torch.ones(1, 1), torch.tensor([0]))).loss for _ in range(3)]

    first, *others = on_ranks(3, run)
    assert first[2] < first[0] and others == [first, first]


@pytest.mark.usually("fairscale-flat-bf16", "fsdp1-flat-fp16", "fsdp2-bf16", "ddp-fp16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_batchnorm_statistics_stay_fp32(engine, precision):
    model = reference.fresh(toys.Cnn)
    reference.start_weights(model)
    images = toys.Images().images[:4]
    model(images)

    def run():
        settings = {"engine": ENGINES[engine] | {"activation_checkpointing": True}, "precision": precision}
        job = Trainer(toys.Cnn, init={"weights": "start.safetensors"}, **settings)
        job.step((images, torch.zeros(4, dtype=torch.long)))
        return job.state_dict()

    state = on_ranks(2, run)[0]
    variance = state["blocks.1.norm.running_var"]
    assert variance.dtype == torch.float32 and not torch.equal(variance, variance.half().float())
    assert_close({name: state[name] for name, _ in model.named_buffers()}, model.named_buffers(), 5e-3)


def parametrized():
    forms = [getattr(nn.utils.parametrizations, name) for name in ("spectral_norm", "weight_norm", "orthogonal")]
    return nn.Sequential(
        *(nn.Sequential(form(nn.Linear(8, 8)), nn.Tanh()) for form in (*forms, nn.utils.spectral_norm))
    )


@pytest.mark.usually("fp16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_parametrized_weights_train_as_under_autocast(precision):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)), torch.arange(4)

    def run():
        for name, engine in ENGINES.items():
            job = Trainer(parametrized, engine=engine, precision={"name": precision, "init_scale": 64})
            (plain := parametrized()).load_state_dict(job.state_dict())
            with torch.autocast("cpu", {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]):
                (loss := nn.functional.cross_entropy(plain(batch[0]).float(), batch[1])).backward()
            norm = nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
            stats = job.step(batch)
            assert (stats.loss, stats.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=0.02), name

    on_ranks(2, run)


def test_an_unsharded_copy_rounds_the_weights_as_the_engine_does():
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))

    def run():
        for name, engine in ENGINES.items():
            job = Trainer(parametrized, engine=engine, precision="bf16")
            with job.evaluating(), unsharded.plain_model(components_of(job).engine) as copy:
                with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                    expected = copy(inputs)
                assert torch.equal(job.predict(inputs), expected), name

    on_ranks(2, run)


def survive_a_nan(engine, runs_ahead=None):
    job, data = Trainer(toys.Cnn, engine=engine), toys.Images(4)
    if runs_ahead is not None:
        components_of(job).loop.updater.runs_ahead = runs_ahead
    labels = torch.tensor(data.targets)
    assert not job.step((data.images, labels)).skipped
    before = job.state_dict()
    assert job.step((data.images * (torch.nan if job.rank == 0 else 1), labels)).skipped
    assert all(torch.equal(tensor, before[name]) for name, tensor in job.state_dict().items() if "tracked" not in name)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_nan_sample_spoils_neither_weights_nor_batchnorm(runs_ahead):
    on_ranks(2, survive_a_nan, "fsdp2", runs_ahead)


class Poisoned:
    def __init__(self, how):
        self.how = how

    def loss(self, model, batch):
        output = model(batch).float().sum()
        return output * torch.nan if self.how == "loss" else (output - output.detach()).sqrt()


@pytest.mark.parametrize(
    ("how", "precision", "message"),
    [("loss", "fp32", "loss was not finite for 10 steps"), ("gradient", "fp16", "loss scale collapsed")],
)
def test_a_run_that_stays_non_finite_ends_with_the_reason(how, precision, message):
    def run():
        job = Trainer(lambda: nn.Linear(2, 2), Poisoned(how), precision=precision)
        for _ in range(100):
            job.step(torch.ones(1, 2))

    with pytest.raises(HarnessError, match=message):
        on_ranks(2, run)


def test_running_ahead_of_the_device_gives_the_same_run():
    """The way that CUDA jobs step, with no wait for the step's outcome, forced here on CPU."""

    def run(ahead):
        job = Trainer(
            Overflowing, "causal_lm", scheduler={"warmup_steps": 9}, trainer={"batch_size": 6, "clip_norm": 1}
        )
        components_of(job).loop.updater.runs_ahead = ahead
        stats = [job.step(batch) for batch in itertools.islice(job.batches(toys.Tokens()), 5)]
        return [(step.skipped, step.lr) for step in stats], job.state_dict()

    ahead, waiting = on_ranks(2, lambda: (run(True), run(False)))[0]
    assert ahead[0] == waiting[0] and ahead[0][1][0]
    assert_close(ahead[1], waiting[1], 1e-6)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_emulation_rounds_and_overflows_like_the_half_type(half):
    def compute(dtype):
        torch.manual_seed(0)
        x, w = (torch.randn(2, 4, 6, 8).to(half).to(dtype).requires_grad_() for _ in range(2))
        outputs = [
            x @ w.mT,
            F.linear(x, w[0, 0], w[0, 0, :, 0]),
            F.conv2d(x, w),
            F.scaled_dot_product_attention(x, w, w),
        ]
        return [*outputs, *(torch.autograd.grad(output.sum(), w)[0] for output in outputs)]

    emulation.switch(True)
    try:
        emulated, exact = compute(half), compute(torch.float32)
        huge = torch.full((2, 2), torch.finfo(half).max ** 0.5, dtype=half)
        assert (huge @ huge).isinf().all()
    finally:
        emulation.switch(False)
    assert all(torch.equal(emulated[index], exact[index].to(half)) for index in (0, 2))
    for actual, expected in zip(emulated, exact, strict=True):
        torch.testing.assert_close(
            actual, expected.to(half), rtol=8 * torch.finfo(half).eps, atol=8 * torch.finfo(half).eps
        )


def test_a_run_whose_steps_all_overflow_says_so():
    for scale, has_updates in ((2**40, False), (8, True)):
        output = train(f"run-{scale}", "precision=fp16", f"precision.init_scale={scale}", "trainer.max_steps=2")
        assert ("no step has updated the model" in output) != has_updates and "were skipped" not in output


def test_the_closing_lines_count_the_skipped_steps():
    output = train(
        "run", "precision=fp16", f"precision.init_scale={2**24}", "trainer.max_steps=16", "trainer.log_every=1"
    )
    skipped = logged("run", "train/skipped_steps")[-1][1]
    assert 0 < skipped < 16 and f"{skipped} of the run's 16 steps were skipped" in output


@pytest.mark.usually("torch")
@pytest.mark.parametrize("scaler", ["torch", "fairscale"])
def test_the_loss_scale_grows_after_a_resume_with_a_shorter_interval(scaler):
    def run(interval):
        precision = {"name": "fp16", "init_scale": 4, "growth_interval": interval}
        engine = ENGINES["fairscale"] | {"scaler": scaler}
        job = Trainer(toys.Lm, "causal_lm", engine=engine, precision=precision, folder="run", resume="auto")
        scales = [job.step(batch).loss_scale for batch in itertools.islice(job.batches(toys.Tokens(64)), 3)]
        job.save()
        return scales

    assert on_ranks(1, run, 100) + on_ranks(1, run, 2) == [[4, 4, 4], [4, 8, 8]]

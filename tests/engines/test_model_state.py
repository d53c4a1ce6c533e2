"""All of a model's state is saved: extra state, buffers that change shape, and the work of state-dict hooks."""

import itertools
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from harness import Trainer
from tests import habits, reference, toys
from tests.engines.test_habits import build, check_all, plain, trainer
from tests.running import ENGINES, ON_DEMAND, TOY, assert_close, cli, on_ranks, refused, summary, train


class KeepsEverything(habits.Net):
    """Each piece of state affects the output. None depends on the samples, so all ranks agree with one process."""

    class block(habits.Block):
        def __init__(self):
            super().__init__()
            self.warmth, self.visits = {"steps": 0}, 0
            self.register_buffer("history", torch.zeros(0))
            self.register_buffer("offset", None)
            self.register_load_state_dict_pre_hook(self.read_visits)
            self.register_state_dict_post_hook(lambda *args: self.write_visits(*args))

        def forward(self, x):
            if self.training:
                self.warmth["steps"] += 1
                self.visits += 2
                self.history = torch.cat([self.history, self.history.new_ones(1)])
                if self.offset is None:
                    self.offset = torch.full((habits.WIDTH,), 0.1, device=x.device)
                    self.register_buffer("late", torch.tensor(3, device=x.device))
            shift = 0 if self.offset is None else self.offset * self.late * self.history.sum()
            return super().forward(x) * (1 + 0.05 * self.warmth["steps"] + 0.01 * self.visits) + shift

        def get_extra_state(self):
            return dict(self.warmth)

        def set_extra_state(self, state):
            self.warmth = dict(state)

        def write_visits(self, _module, state, prefix, _metadata):
            state[prefix + "visits"] = torch.tensor(self.visits)
            state[prefix + "gain"] = state.pop(prefix + "norm.weight")
            state[prefix + "up.weight"] = state[prefix + "up.weight"].T.half()

        def read_visits(self, _module, state, prefix, *_):
            self.visits = int(state.pop(prefix + "visits"))
            state[prefix + "norm.weight"] = state.pop(prefix + "gain")
            state[prefix + "up.weight"] = state[prefix + "up.weight"].T.float()
            for name in ("history", "offset", "late"):
                if prefix + name in state:
                    self.register_buffer(name, state[prefix + name].clone())


def steps(job, count):
    return [job.step(batch).loss for batch in itertools.islice(job.batches(toys.Tokens()), count)]


def resumes(kind, engine, folder, other=None, **settings):
    """Save after two steps and resume for two more. Compare with an uninterrupted run, and with plain PyTorch."""
    whole, resumed = trainer(kind, engine, **settings), trainer(kind, other or engine, **settings)
    losses = steps(whole, 2)
    resumed.load(whole.save(folder))
    losses += steps(resumed, 2)
    steps(whole, 2)
    assert_close(resumed.state_dict(), whole.state_dict(), 1e-3 if other else 0)
    if not settings:
        assert losses == pytest.approx(plain(kind)[0], abs=1e-4)
        assert_close(resumed.state_dict(), plain(kind)[1], 1e-3)


@pytest.mark.usually("fsdp1-flat")
@pytest.mark.parametrize("engine", ON_DEMAND)
def test_resume(engine):
    def all_kinds():
        resumes(KeepsEverything, ENGINES[engine], "same")
        resumes(KeepsEverything, ENGINES[engine], "other", other=ENGINES["fsdp2" if engine == "ddp" else "ddp"])
        resumes(habits.Thaws, ENGINES[engine], "unfrozen")
        resumes(habits.Thaws, ENGINES[engine], "averaged", ema_decay=0.5)
        resumes(habits.MomentumTeacher, ENGINES[engine], "half", precision="bf16")

    on_ranks(2, all_kinds)


def model_flags(target, *more):
    return [f"model._target_={__name__}.{target}", "trainer.max_steps=4", *more]


def plain_loss(model):
    return reference.mean_loss(model.eval(), list(toys.Tokens(9, seed=1))).item()


def test_eval_export_and_init_weights_have_all_the_state():
    flags = model_flags("KeepsEverything")
    train("run", *flags)
    logged = summary("run")["metrics"]["val/loss"]
    cli("eval", "checkpoint=run", "hydra.run.dir=eval", "engine=fairscale", "launch.nproc=3")
    assert summary("eval")["metrics"]["val/loss"] == pytest.approx(logged, abs=1e-6)
    cli("export", "run", "model.pt")
    (model := KeepsEverything()).load_state_dict(torch.load("model.pt"))
    assert plain_loss(model) == pytest.approx(logged, abs=1e-2) and model.blocks[0].visits == 8
    assert "blocks.0._extra_state" in refused("export", "run", "model.safetensors")

    def started_from(weights):
        return Trainer(KeepsEverything, "causal_lm", init={"weights": weights}).validate(toys.Tokens(9, seed=1))

    assert on_ranks(2, started_from, "run")[0]["val/loss"] == pytest.approx(logged, abs=1e-6)
    assert on_ranks(2, started_from, "model.pt")[0]["val/loss"] == pytest.approx(plain_loss(model), abs=1e-5)


def quantised():
    model = habits.Net()
    for block in model.blocks:
        block.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.prepare_qat(model)


@pytest.mark.exhaustive
def test_a_model_prepared_for_quantisation_resumes_evaluates_and_exports():
    flags = model_flags("quantised", "checkpoint.every=2", "checkpoint.keep=9")
    assert "each rank changes its own copy of blocks.0" in train("run", *flags)
    train("resumed", *flags, "resume=run/checkpoints/step-00000002")
    cli("eval", "checkpoint=resumed", "hydra.run.dir=eval")
    assert summary("run")["metrics"] == summary("resumed")["metrics"] == summary("eval")["metrics"]
    cli("export", "run", "model.safetensors")
    quantised().load_state_dict(load_file("model.safetensors"))


class Remembers(habits.Net):
    """Keeps a count of its calls, and a queue of this rank's samples that grows in validation too."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("queue", torch.zeros(0, habits.WIDTH))

    def body(self, x):
        self.calls += 1
        self.queue = torch.cat([self.queue, x.detach().mean(1)])
        return super().body(x + self.queue.mean(0) / self.calls)

    def get_extra_state(self):
        return self.calls, len(self.queue)

    def set_extra_state(self, state):
        self.calls = state[0]


def test_state_that_differs_by_rank_resumes_and_validation_leaves_it_alone():
    def run():
        habits.Task.depends_on_split = True  # in this rank only: the queue mixes a rank's samples
        whole, other, resumed = (trainer(Remembers, "fsdp2") for _ in range(3))
        expected, losses = steps(whole, 4), steps(other, 2)
        other.validate(toys.Tokens(5))
        resumed.load(other.save("run"))
        return expected, losses + steps(resumed, 2), len(resumed.model.queue)

    results = on_ranks(2, run)
    assert results[0][0] == results[0][1] and [result[2] for result in results] == [12, 8]


def test_extra_state_that_is_not_plain_data_is_refused_at_the_start():
    class Odd(nn.Linear):
        def get_extra_state(self):
            return habits.Output(torch.ones(1))

    with pytest.raises(Exception, match="module_state cannot be saved.*Keep to numbers"):
        on_ranks(1, lambda: Trainer(partial(Odd, 2, 2)))


def graph(persistent):
    model = habits.Net()
    model.register_buffer("edges", torch.eye(3).to_sparse(), persistent=persistent)
    return model


def test_a_sparse_buffer_is_refused_at_the_start_and_the_cure_works():
    assert "persistent=False" in refused("train", *TOY, *model_flags("graph", "+model.persistent=true"))
    train("run", *model_flags("graph", "+model.persistent=false"))


def test_a_buffer_of_another_size_is_still_refused():
    def sized(size):
        model = build(habits.Net)
        model.register_buffer("mask", torch.ones(size))
        return model

    def run():
        path = Trainer(partial(sized, 3), optimizer=reference.sgd).save("run")
        Trainer(partial(sized, 4), optimizer=reference.sgd).load(path)

    with pytest.raises(Exception, match=r"mask \(file \[3\], model \[4\]\)"):
        on_ranks(1, run)


class ClampsNothing(habits.Net):
    def __init__(self):
        super().__init__()
        self.empty = nn.Parameter(torch.zeros(0))

    def body(self, x):
        with torch.no_grad():
            self.empty.clamp_(0, 1)
        return super().body(x)


def test_a_parameter_with_no_elements_may_be_changed_in_place():
    check_all(2, [ClampsNothing], "fsdp2")


def test_validation_takes_sparse_and_infinite_buffers():
    def model():
        net = build(habits.Net)
        net.register_buffer("graph", torch.eye(2).to_sparse())
        net.register_buffer("highest", torch.zeros(2))
        return net

    def run():
        job, seen = Trainer(model, "causal_lm", reference.sgd, trainer={"batch_size": 4}), []
        job.step(next(job.batches(toys.Tokens())))
        job.model.highest.copy_(torch.tensor([3.0, 3.0] if torch.distributed.get_rank() else [-torch.inf, 1.0]))
        job.model.register_forward_pre_hook(lambda net, _: seen.append((net.graph.to_dense(), net.highest.clone())))
        job.validate(toys.Tokens())
        return [tensor.tolist() for tensor in seen[-1]]

    assert on_ranks(2, run) == [[[[1, 0], [0, 1]], [-torch.inf, 2]]] * 2

import itertools
import os

import pytest
import timm
import torch
import torchvision
import transformers
from harness.models.gpt import GPT
from torch import nn

from harness import Refusal, Trainer
from harness.init import construction
from harness.training.trainer import components_of
from tests import toys
from tests.running import ENGINES, SHARDED, assert_close, on_ranks


class Fussy(toys.Lm):
    """What constructors do after their layers are made."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6), 2, enable_nested_tensor=False)
        self.recurrent = nn.LSTM(3, 2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        self.rates = [rate.item() for rate in torch.linspace(0, 0.1, 3)] + torch.rand(2).tolist()
        self.table = torch.randn(3)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1), persistent=False)
        self.register_buffer("noise", torch.randn(4) * self.rates[-1])
        nn.init.trunc_normal_(self.embed.weight, std=1.0, a=-0.5, b=1.5)
        nn.init.orthogonal_(self.blocks[0].down.weight)
        nn.init.eye_(self.unused.weight)
        for block in self.blocks:
            block.up.reset_parameters()
            block.up.bias.data = block.up.bias.data * 2 + self.embed.weight.data.std()
            block.norm.bias.data = torch.tensor([0.1] * 7)
        with torch.no_grad():
            self.embed.weight[3].zero_()
            self.blocks[1].down.weight.copy_(self.blocks[0].up.weight.T)
            self.blocks[0].up.weight[self.blocks[0].up.weight > 0.2] *= 0.5


class OwnGenerator(toys.Lm):
    def __init__(self):
        super().__init__()
        with open("builders", "a") as file:
            self.embed.weight.data.normal_(generator=torch.Generator().manual_seed(5))
            file.write(os.environ.get("RANK", "test"))


class Unpicklable(OwnGenerator):
    def __init__(self):
        super().__init__()
        self.activation = lambda x: x


def tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))


MODELS = {
    "fussy": Fussy,
    "gpt": lambda: GPT(11, 6, 2, 8, 2),
    "llama": tiny_llama,
    "resnet": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, zero_init_residual=True),
    "vit": lambda: torchvision.models.VisionTransformer(8, 4, 2, 2, 8, 12),
    "timm": lambda: timm.create_model("test_vit", drop_path_rate=0.1),
}


def everything(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


@pytest.mark.parametrize("name", MODELS)
def test_deferred_values_equal_an_eager_build_bit_for_bit(name):
    eager, deferred = construction.build_whole(MODELS[name], 3), construction.build_deferred(MODELS[name], 3)
    made = dict(deferred.model.named_parameters())
    assert all(param.is_meta or param.dim() == 0 for param in made.values())  # torch.tensor(0.5) is real from the start
    values = made | {name: deferred.compute(name) for name in deferred.pending}
    assert_close(values, eager.named_parameters(), 0)
    assert_close(deferred.model.named_buffers(), eager.named_buffers(), 0)
    other = construction.build_whole(MODELS[name], 4)
    assert any(not torch.equal(values[name], parameter) for name, parameter in other.named_parameters())


@pytest.mark.usually("fairscale-flat-2", "fsdp2-2")
@pytest.mark.parametrize(("engine", "nproc"), list(zip(ENGINES, itertools.cycle([2, 3]), strict=False)))
def test_meta_equals_eager_on_every_engine_and_ties_hold(engine, nproc):
    expected = construction.build_whole(Fussy, 3)

    def run(mode):
        job = Trainer(
            Fussy, "causal_lm", engine=ENGINES[engine], seed=3, init={"mode": mode}, trainer={"batch_size": 6}
        )
        model = components_of(job).engine.model
        first = job.state_dict() | {"wave": model.wave, "mask": model.mask}
        job.step(next(job.batches(toys.Tokens())))
        return first, job.state_dict(), components_of(job).model.origin, (model.rates, model.table.tolist())

    for meta, eager in on_ranks(nproc, lambda: (run("meta"), run("eager"))):
        assert "sharded first" in meta[2] and meta[3] == eager[3]
        assert_close(meta[0], everything(expected), 0)
        assert_close(meta[1], eager[1], 0)
        assert torch.equal(meta[1]["head.weight"], meta[1]["embed.weight"])


@pytest.mark.parametrize(
    ("model", "how", "builders"), [(OwnGenerator, "rank 0 alone", "0"), (Unpicklable, "one rank at", "012")]
)
@pytest.mark.parametrize("engine", SHARDED[::2])
def test_a_model_that_defeats_deferral_is_built_by_rank_0(engine, model, how, builders):
    def run():
        job = Trainer(model, engine=ENGINES[engine], init={"mode": "meta"})
        return job.state_dict(), components_of(job).model.origin

    state, origin = on_ranks(3, run)[2]
    with open("builders") as file:
        assert how in origin and "generator of its own" in origin and file.read() == builders
    assert_close(state, construction.build_whole(model, 0).state_dict(), 0)


def test_auto_chooses_by_size(monkeypatch):
    def origin():
        return components_of(Trainer(toys.Lm)).model.origin

    assert on_ranks(1, origin) == ["built on every rank"]
    monkeypatch.setattr(construction, "LARGE", 200)
    assert on_ranks(1, origin) == ["sharded first, then filled"]


@pytest.mark.parametrize("mode", ["eager", "meta"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model, "extra", nn.Parameter(torch.empty(4))), "never initialised.*extra"),
        (lambda model: model.register_buffer("extra", torch.empty(4), False), "never initialised.*extra"),
        (lambda model: model.unused.bias.data.div_(0), "not finite: unused.bias"),
        (lambda model: setattr(model, "extra", nn.Linear(2, 2, device="meta")), "never initialised.*extra"),
        (lambda model: setattr(model.blocks[0].up.weight, "data", model.blocks[1].up.weight.data), "same memory"),
    ],
)
def test_unsound_tensors_are_refused_before_step_1(mode, spoil, message):
    def model():
        spoil(built := toys.Lm())
        return built

    with pytest.raises(Refusal, match=message):
        on_ranks(2, lambda: Trainer(model, init={"mode": mode}))

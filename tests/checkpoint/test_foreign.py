import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchvision
import transformers
from fairscale.nn import FullyShardedDataParallel
from harness.models import torchvision_zoo
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness import Refusal, Trainer
from harness.engines.on_demand import fairscale_patches
from tests import reference, toys
from tests.running import ENGINES, TOY, assert_close, cli, on_ranks, refused, stored, summary, train


def loaded(weights, model=toys.Cnn, engine="fsdp2", **init):
    settings = {"engine": ENGINES[engine], "init": {"weights": str(weights), "mode": "meta"} | init}
    return on_ranks(3, lambda: Trainer(model, **settings).state_dict())[2]


@pytest.fixture
def state():
    model = reference.fresh(toys.Cnn)
    model(torch.randn(4, 1, 6, 6))
    return model.state_dict()


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": prefixed(state, "module."), "epoch": 3, "rng": torch.get_rng_state()},
        lambda state: {"state_dict": prefixed(state, "model._orig_mod.")},
        lambda state: {name.replace(".conv", "._fsdp_wrapped_module.conv"): tensor for name, tensor in state.items()},
    ],
)
def test_torch_files(state, wrap):
    torch.save(wrap(state), "weights.pt")
    assert_close(loaded("weights.pt"), state, 0)


@pytest.mark.parametrize("engine", ENGINES)
def test_indexed_safetensors_in_bf16_with_the_tied_head_left_out(engine):
    state = {name: tensor.bfloat16() for name, tensor in reference.fresh(toys.Lm).state_dict().items()}
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(state) if name != "head.weight"}
    Path("weights").mkdir()
    for file in set(files.values()):
        save_file({name: state[name] for name in files if files[name] == file}, f"weights/{file}")
    Path("weights/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_close(loaded("weights", toys.Lm, engine), {name: tensor.float() for name, tensor in state.items()}, 0)


def test_a_dcp_folder_from_a_plain_fsdp2_script(state):
    def save():
        model = toys.Cnn()
        model.load_state_dict(state)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        dcp.save({"app": {"model": model.state_dict(), "optim": {"lr": 0.1, "x": torch.ones(1)}}}, checkpoint_id="dcp")

    on_ranks(2, save)
    assert_close(loaded("dcp", engine="fairscale-flat"), state, 0)


@pytest.mark.parametrize("flatten", [True, False])
def test_fairscales_per_rank_shards(state, flatten):
    def save():
        fairscale_patches.install()
        model, options = toys.Cnn(), {"flatten_parameters": flatten, "compute_device": torch.device("cpu")}
        model.load_state_dict(state)
        model.blocks = nn.Sequential(*(FullyShardedDataParallel(block, **options) for block in model.blocks))
        model = FullyShardedDataParallel(model, **options)
        shard = {"weights": model.local_state_dict(), "meta": model.local_metadata_dict()}
        torch.save(shard, f"shards/rank-{dist.get_rank()}.pt")

    Path("shards").mkdir()
    on_ranks(2, save)
    assert_close(loaded("shards"), state, 0)
    with pytest.raises(Refusal, match="every rank"):
        loaded("shards/rank-0.pt")


def test_keys_that_do_not_fit_are_listed_unless_allowed(state):
    torch.save(state | {"old.weight": torch.ones(1)}, "weights.pt")
    with pytest.raises(Refusal, match=r"(?s)head.weight \(file \[3, 5\], model \[4, 5\]\).*old.weight.*allow_missing"):
        loaded("weights.pt", lambda: toys.Cnn(4))
    result = loaded("weights.pt", lambda: toys.Cnn(4), allow_missing=["head"], allow_unexpected=["old.*"])
    assert torch.equal(result["blocks.1.conv.weight"], state["blocks.1.conv.weight"]) and len(result["head.bias"]) == 4


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_reading_weights_runs_no_code(state):
    torch.save({"model": state, "extra": Trap()}, "weights.pt")
    Path("dcp").mkdir()
    Path("dcp/.metadata").write_bytes(pickle.dumps(Trap()))
    Path("junk.safetensors").write_text("not weights")
    for weights, cause in (("weights.pt", "mkdir"), ("dcp", "mkdir"), ("junk.safetensors", "not safetensors")):
        assert cause in refused("train", *TOY, f"init.weights={weights}")
    assert not Path("sprung").exists()


def test_export_and_back():
    train("run", "engine=fairscale")
    expected = stored("run")["model"]
    cli("export", "run", "out.safetensors")
    cli("export", "run", "out.pt", "--dtype", "bf16")
    toys.Lm().load_state_dict(load_file("out.safetensors"))
    assert_close(torch.load("out.pt"), {name: tensor.bfloat16() for name, tensor in expected.items()}, 0)
    for weights in ("out.safetensors", "run"):
        assert_close(loaded(weights, toys.Lm), expected, 0)
    assert "only a transformers model" in refused("export", "run", "folder")


def test_torchvisions_published_weights_with_a_new_head(monkeypatch):
    """The file is put in torch's download cache, under the published name."""
    monkeypatch.setenv("TORCH_HOME", os.getcwd())
    state = torchvision.models.squeezenet1_1().state_dict()
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(state, "hub/checkpoints/" + torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2])
    result = on_ranks(2, lambda: Trainer(lambda: torchvision_zoo.build("squeezenet1_1", 3, "DEFAULT")).state_dict())[0]
    body = [name for name in state if name.startswith("features")]
    assert all(torch.equal(result[name], state[name]) for name in body) and len(result["classifier.1.bias"]) == 3


@pytest.mark.usually("fairscale-flat")
@pytest.mark.parametrize("engine", ["fairscale-flat", "fsdp1", "fsdp2"])
def test_a_transformers_folder_in_and_out(engine):
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=6, n_embd=8, n_layer=2, n_head=2, eos_token_id=0, bos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    flags = ["model._target_=harness.models.hf.causal_lm", "+model.name=tiny", "init.mode=meta"]
    flags += [f"engine={ENGINES[engine]['name']}", "engine.activation_checkpointing=true"]
    train("run", *flags, "optimizer.lr=0", "trainer.max_steps=1")
    train("tuned", *flags)
    cli("export", "tuned", "exported")
    data = toys.Tokens(9, 1)
    for run, folder in (("run", "tiny"), ("tuned", "exported")):
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(data.inputs).logits
        expected = nn.functional.cross_entropy(logits.flatten(0, 1), data.labels.flatten())
        assert summary(run)["metrics"]["val/loss"] == pytest.approx(expected.item(), abs=1e-5)

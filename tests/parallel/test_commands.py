"""The commands on meshes of four ranks, and `harness plan` for them."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.parallel import cases
from tests.parallel.cases import MODELS, Texts
from tests.running import assert_close, cli, logged, summary

DATA = "{_target_:tests.parallel.cases.Texts}"
FLAGS = ["model=hf_causal_lm", "model.name=base", "task=causal_lm", f"++data.train={DATA}", f"++data.val={DATA}"]
FLAGS += ["optimizer.lr=0.01", "optimizer.weight_decay=0.1", "++optimizer.eps=1e-3", "++optimizer.betas=[0.9,0.999]"]
FLAGS += ["trainer.batch_size=5", "trainer.micro_batch_size=2", "trainer.shuffle=false", "trainer.clip_norm=0.5"]
FLAGS += ["launch.nproc=4", "launch.threads=1", "loader.workers=0"]
SIZES = ("tp_size", "cp_size", "ep_size")


def mesh_flags(mesh):
    """Such as "tp-ep", or an engine's name. With one dimension named, the other two ranks shard the weights."""
    if mesh in ("fairscale", "ddp"):
        return [f"engine={mesh}", "launch.nproc=3", "engine.cp_size=1"]
    return [f"engine.{size}={2 if size[:2] in mesh else 1}" for size in SIZES]


JOURNEYS = [
    (model, *pair) for model in ("llama", "qwen3") for pair in [("tp", "cp"), ("cp", "tp-cp"), ("tp-cp", "fairscale")]
]
JOURNEYS += [
    ("qwen3_moe", *pair)
    for pair in [("tp", "ep"), ("ep", "cp"), ("cp", "tp-ep"), ("tp-ep", "cp-ep"), ("cp-ep", "tp-cp"), ("tp-cp", "ddp")]
]


@pytest.mark.usually("qwen3_moe-cp-tp-ep")
@pytest.mark.parametrize(("name", "first", "second"), JOURNEYS)
def test_a_published_model_trains_as_in_one_process_across_a_resume_on_another_mesh(name, first, second):
    torch.manual_seed(0)
    (model := MODELS[name]()).save_pretrained("base")
    output = cli("train", *FLAGS, *mesh_flags(first), "trainer.max_steps=3", "hydra.run.dir=run")
    assert f"{first[:2]}_size=2" in output and "schedule=native" in output and "Warning" not in output
    assert summary("run")["first_step_check"] == {"status": "passed"}
    cli("train", "hydra.run.dir=run", "resume=auto", *mesh_flags(second), "trainer.max_steps=6")
    cli("export", "run", "trained/")
    cases.plain_steps(model, 6)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("trained").state_dict(), model.state_dict())
    with torch.no_grad():
        assert logged("run", "val/loss")[-1][1] == pytest.approx(
            cases.plain_loss(model, list(Texts())).item(), abs=1e-5
        )


@pytest.mark.exhaustive
def test_eval_and_predict_run_on_any_mesh_and_write_each_sample_once():
    MODELS["llama"]().save_pretrained("base")
    cli("train", *FLAGS, *mesh_flags("tp-cp"), "trainer.max_steps=2", "hydra.run.dir=run")
    for number, flags in enumerate([["launch.nproc=3"], ["launch.nproc=4", "engine.tp_size=2"]]):
        cli("eval", "checkpoint=run", *flags, f"hydra.run.dir=eval{number}", f"predictions={number}.jsonl")
        assert summary(f"eval{number}")["metrics"] == pytest.approx(summary("run")["metrics"], abs=1e-5)
        assert [json.loads(line)["index"] for line in open(f"{number}.jsonl")] == list(range(23))  # noqa: SIM115
    cli("predict", "checkpoint=run", f"input={DATA}", "launch.nproc=4", "engine.cp_size=2", "predictions=out.pt")
    cli("export", "run", "weights.safetensors")
    (twin := MODELS["llama"]()).load_state_dict(load_file("weights.safetensors"))
    assert torch.equal(torch.load("out.pt")["next_tokens"], twin(Texts().inputs).logits.argmax(-1))


USERS = ["++model={_target_:tests.parallel.cases.UsersModel,dropout:0.2}", *FLAGS[2:], "engine.tp_size=2"]


@pytest.mark.usually("qkv_colwise")
@pytest.mark.parametrize("style", ["qkv_colwise", "colwise"])
def test_verify_judges_a_users_plan_in_spite_of_dropout(style):
    plan = f"engine.tp_plan={{blocks.*.qkv:{style},out:rowwise}}"
    output = cli("verify", *USERS, plan, "launch.nproc=2", status=int(style == "colwise"))
    assert ("FAIL: UsersModel cannot run with engine.tp_size=2" if style == "colwise" else "PASS") in output


@pytest.mark.exhaustive
def test_a_plan_can_be_given_on_a_resume_and_is_dropped_with_the_engine():
    cli("train", *USERS[:-1], "launch.nproc=2", "trainer.max_steps=1", "hydra.run.dir=run")
    again = ["train", "hydra.run.dir=run", "resume=auto"]
    plan = "engine.tp_plan={blocks.*.qkv:qkv_colwise,out:rowwise}"
    assert "tp_size=2" in cli(*again, "engine.tp_size=2", plan, "trainer.max_steps=2")
    assert "fsdp2, sharding=full, tp_size=2" in cli(*again, "trainer.max_steps=3")
    assert "fairscale, sharding=full, flatten_parameters=true;" in cli(
        *again, "engine=fairscale", "trainer.max_steps=4"
    )


@pytest.mark.exhaustive
def test_a_rank_that_hangs_inside_a_split_block_is_named():
    MODELS["llama"]().save_pretrained("base")
    hanging = "+callbacks.hang._target_=tests.parallel.cases.HangsInABlock"
    flags = [*FLAGS, *mesh_flags("tp-cp"), hanging, "launch.timeout_s=10", "trainer.max_steps=3"]
    output = cli("train", *flags, status=1)
    assert re.search(r"rank 2 .*is stuck at .*cases\.py", output) and not re.search(r"rank [013] .*is stuck", output), (
        output
    )


def gib(output, row):
    return float(re.search(rf"^{row} +([\d.e-]+)$", output, re.M)[1])


SMALL = ["+experiment=gpt2_124m", "data=random_tokens", "model.layers=4", "data.seq_len=8192", "trainer.batch_size=16"]
SMALL += ["trainer.micro_batch_size=1", "engine.compile=false", "plan.world_size=16"]


def test_plan_names_a_mesh_that_fits():
    output = cli("plan", *SMALL, "plan.memory_gib=3")
    assert "does not fit" in output and "Of the meshes that fit" in output
    overrides = output.splitlines()[-1].split()
    assert any(override.startswith(("engine.tp_size", "engine.cp_size")) for override in overrides)
    assert "\nfits a card" in cli("plan", *SMALL, "plan.memory_gib=3", *overrides)


@pytest.mark.exhaustive
def test_plan_knows_each_way_to_need_less_memory():
    whole = gib(cli("plan", *SMALL), "activations")
    for option in ("tp_size=2", "cp_size=2"):
        assert 0.5 <= gib(cli("plan", *SMALL, f"engine.{option}"), "activations") / whole <= 0.65
    offloaded = cli("plan", *SMALL, "engine.offload_activations=true")
    kept, moved = gib(offloaded, "activations"), gib(offloaded, "host memory for activations")
    assert kept < 0.6 * whole and kept + moved == pytest.approx(whole, rel=0.15)
    assert gib(cli("plan", *SMALL, "precision=float8"), "activations") == whole
    lora = [*SMALL, "lora.rank=4", "data.vocab_size=256"]
    assert (
        0.28
        < gib(cli("plan", *lora, "data.seq_len=8", "lora.quantize=nf4"), "frozen base")
        / gib(cli("plan", *lora, "data.seq_len=8"), "frozen base")
        < 0.3
    )
    cases.published("qwen3_moe", **cases.EXPERTS | {"moe_intermediate_size": 4096}).save_pretrained("base")
    sharded, divided = (cli("plan", *FLAGS, "plan.world_size=4", f"engine.ep_size={size}") for size in (1, 4))
    assert gib(divided, "gathered weights and buffers") < 0.3 * gib(sharded, "gathered weights and buffers")
    assert gib(divided, "parameters") == gib(sharded, "parameters")


@pytest.mark.exhaustive
@pytest.mark.parametrize("experiment", ["gpt_8b_128k", "gpt_70b_32k"])
def test_the_long_context_experiments_fit(experiment):
    assert "\nfits a card of 80 GiB" in cli("plan", f"+experiment={experiment}")

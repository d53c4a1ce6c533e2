"""float8 against torchao in one process, and a 4-bit base against bitsandbytes' own layers."""

from dataclasses import replace
from functools import partial

import bitsandbytes
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from harness import Refusal
from harness.engines.transforms import quantization
from harness.training.trainer import components_of
from tests import reference
from tests.parallel import cases
from tests.parallel.cases import Texts, published
from tests.parallel.test_commands import FLAGS
from tests.running import ENGINES, assert_close, cli, on_ranks, summary

LLAMA = partial(published, "llama", hidden_size=128, intermediate_size=128, head_dim=32, initializer_range=0.05)


class Gradients:
    def on_before_update(self, trainer):
        self.whole = cases.whole_gradients(trainer)


def distance(actual, expected):
    gaps = torch.cat([(actual[name] - gradient).flatten() for name, gradient in expected.items()])
    return float(gaps.norm() / torch.cat([gradient.flatten() for gradient in expected.values()]).norm())


def plain_gradients(state, in_float8):
    model = LLAMA()
    model.load_state_dict(state)
    model.to(torch.bfloat16).model.rotary_emb = LLAMA().model.rotary_emb  # Buffers stay in fp32.
    if in_float8:
        config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
        convert_to_float8_training(model.model, config=config)
    inputs, labels = Texts()[:4]
    nn.functional.cross_entropy(model(inputs).logits.float().flatten(0, 1), labels.flatten()).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


@pytest.mark.usually("fsdp2-native")
@pytest.mark.parametrize("engine", ["fsdp2-native", "fairscale-flat", "fsdp1", "tp", "cp"])
def test_float8_gives_torchaos_gradients(engine):
    def run():
        limits = {"batch_size": 4, "micro_batch_size": None, "check_first_step": True}
        # The reference uses torch's own bf16 kernels. Emulated ones round differently, and float8 magnifies that.
        precision = {"name": "float8", "emulate": False}
        settings = {"precision": precision, "trainer": limits, "callbacks": [seen := Gradients()]}
        job = cases.trainer(LLAMA, ENGINES.get(engine) or {f"{engine}_size": 2}, **settings)
        state = job.state_dict()
        cases.train_to(job, 1)
        return state, seen.whole

    state, gradients = on_ranks(2, run)[0]
    from_float8, from_bf16 = (distance(gradients, plain_gradients(state, choice)) for choice in (True, False))
    # Split layers and losses round differently in bf16, and float8 magnifies that.
    assert from_float8 < (0.06 if engine in ("tp", "cp") else 0.01) and 0.07 < from_bf16 < 0.15


@pytest.mark.exhaustive
def test_a_float8_run_verifies_and_evaluates_to_its_logged_loss_and_resumes_in_bf16():
    LLAMA().save_pretrained("base")
    flags = [*FLAGS, "launch.nproc=2", "precision=float8"]
    assert "PASS" in cli("verify", *flags, "verify.steps=1")
    output = cli("train", *flags, "trainer.max_steps=2", "hydra.run.dir=run")
    assert "14 of the model's 15 linear layers compute in float8" in output and "products emulated" in output
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"]
    cli("train", "resume=run", "precision=bf16", "trainer.max_steps=3")


@given(st.integers(1, 300), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_packing_gives_bitsandbytes_values_and_rounding_twice_changes_nothing(numel, dtype):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(numel))
    padded = nn.functional.pad(values, (0, -numel % 64)).view(-1, 64)
    expected = bitsandbytes.functional.dequantize_4bit(*bitsandbytes.functional.quantize_4bit(padded, quant_type="nf4"))
    rounded = quantization.unpack(quantization.pack(values, dtype), values.shape, torch.float32)
    assert torch.equal(rounded, expected.flatten()[:numel]) and torch.equal(quantization.rounded(rounded), rounded)


def on_4_bit_base(folder="base"):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # bitsandbytes' fast path for inference would compute in bf16.
    return model


QLORA = {"rank": 2, "targets": "all-linear", "quantize": "nf4"}
QLORA_ENGINES = {
    "fsdp2-3": (3, {}),
    "ddp-2": (2, {"name": "ddp"}),
    "recomputed-1": (1, {"activation_checkpointing": True, "offload_activations": True}),
    "tp-cp-4": (4, {"tp_size": 2, "cp_size": 2, "cpu_offload": True}),
}


@pytest.mark.usually("fsdp2-3")
@pytest.mark.parametrize("engine", QLORA_ENGINES)
def test_qlora_trains_as_peft_does_on_a_4_bit_base(engine):
    reference.fresh(LLAMA).save_pretrained("base")
    ranks, options = QLORA_ENGINES[engine]

    def run():
        job = cases.trainer(LLAMA, options, lora=QLORA, init={"weights": "base"}, in_script=ranks == 2)
        start, shards = job.state_dict(), components_of(job).engine.shards
        stats = [value for step in cases.train_to(job, 3) for value in (step.loss, step.grad_norm)]
        return (
            start,
            stats,
            job.state_dict(),
            [(shard.nbytes, shard.region.numel) for shard in shards if shard.param.is_quantized],
        )

    start, stats, trained, sizes = on_ranks(ranks, run)[0]
    assert len(sizes) == 14 and all(nbytes * 64 == numel * 36 for nbytes, numel in sizes)
    twin = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"), on_4_bit_base()
    )
    adapters = {name: parameter for name, parameter in twin.train().named_parameters() if "lora_" in name}
    for name, parameter in adapters.items():
        parameter.data.copy_(start[name])
    assert stats == pytest.approx(cases.plain_steps(twin, 3), abs=1e-4)
    assert_close({name: trained[name] for name in adapters}, adapters)


@pytest.mark.usually("file")
@pytest.mark.parametrize("base", ["file", "random"])
def test_a_qlora_run_resumes_on_other_ranks_and_exports_what_it_validated(base):
    reference.fresh(LLAMA).save_pretrained("base")
    flags = [*FLAGS, "lora.rank=2", "lora.quantize=nf4", "init.mode=meta", f"model.pretrained={base == 'file'}"]
    assert "14 layers in NF4" in cli("train", *flags, "launch.nproc=3", "trainer.max_steps=2", "hydra.run.dir=run")
    cli("train", "resume=auto", "hydra.run.dir=run", "launch.nproc=2", "trainer.max_steps=4")
    cli("export", "run", "merged/")
    models = [transformers.AutoModelForCausalLM.from_pretrained("merged")]
    if base == "file":
        cli("export", "run", "adapter/", "--adapter")
        models.append(peft.PeftModel.from_pretrained(on_4_bit_base(), "adapter"))
    else:
        assert "PASS" in cli("verify", *flags, "launch.nproc=2", "verify.steps=1")
    for model in models:
        with torch.no_grad():
            loss = cases.plain_loss(model, list(Texts())).item()
        assert loss == pytest.approx(summary("run")["metrics"]["val/loss"], abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (LLAMA, {"lora": QLORA, "precision": "float8"}, "cannot compute in float8"),
        (cases.MODELS["llama"], {"lora": QLORA, "engine": {"tp_size": 2}}, "inside the blocks of 64"),
        (partial(published, "gpt2"), {"lora": QLORA}, "has no nn.Linear besides its head"),
        (partial(cases.MODELS["gpt"].func, 37, 16, 2, 12, 2), {"precision": "float8"}, "has sizes that 16 divides"),
    ],
)
def test_what_cannot_be_quantised_is_refused(model, settings, cause):
    with pytest.raises(Refusal, match=cause):
        on_ranks(2, lambda: cases.trainer(model, **{"engine": {}} | settings) and None)

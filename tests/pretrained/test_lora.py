from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from harness import Refusal
from harness.data.chat import chat
from harness.training.trainer import components_of
from tests import reference, toys
from tests.pretrained import tiny
from tests.running import ENGINES, assert_close, cli, logged, on_ranks, refused, stored, summary

LORA = {"rank": 2, "alpha": 6, "targets": ["q_proj", "down_proj"]}
JOB = ["model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=chat", "data.path=chats.jsonl", "lora.rank=2"]
JOB += ["data.val_fraction=0.2", "trainer.batch_size=4", "trainer.max_steps=2", "optimizer.lr=0.05", "launch.nproc=2"]
JOB += ["loggers.tensorboard=null"]
TOKENS = torch.arange(20, 32).view(2, 6)


def chats(name="chats.jsonl"):
    return chat(name, "val", "base", val_fraction=1)


def give_adapters_values(job):
    """B starts as zeros, with which A would get no gradient."""
    engine = components_of(job).engine
    engine.release()
    for number, shard in enumerate(engine.shards):
        if "lora_B" in shard.name:
            values = torch.randn(shard.shape, generator=torch.Generator().manual_seed(number)) / 5
            shard.values.copy_(shard.region.take(values))


def steps(engine, task="causal_lm", count=2, lora=LORA, **settings):
    data = chats()
    limits = {"batch_size": len(data), "micro_batch_size": 2} | settings.pop("trainer", {})
    job = tiny.trainer(engine, task=task, lora=lora, trainer=limits, **settings)
    give_adapters_values(job)
    first, batches = job.state_dict(), job.batches(data)
    return first, [job.step(next(batches)).loss for _ in range(count)], job.state_dict(), job


def pefts(first, device="cpu"):
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules=LORA["targets"]))
    model.get_base_model().load_state_dict(
        {name: values for name, values in first.items() if "lora_" in name}, strict=False
    )
    return model


def matches_peft(engine, tolerance=1e-5, **settings):
    first, losses, last, _ = steps(engine, **settings)
    model, data = pefts(first), chats()
    optimizer, batch = reference.optimizer_of(model), data.collate(list(data))
    for loss in losses:
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        expected = nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        expected.backward()
        optimizer.step(), optimizer.zero_grad()
        assert loss == pytest.approx(expected.item(), abs=tolerance), engine
    assert_close(last, model.get_base_model().state_dict(), tolerance)
    assert any(not torch.equal(first[name], last[name]) for name in first if "lora_A" in name)


@pytest.fixture
def base():
    tiny.write(tiny.conversations())
    return tiny.language_model(tie_word_embeddings=True)


def test_losses_and_updates_are_pefts(base):
    def run():
        for engine in ENGINES:
            matches_peft(engine, init={"mode": "meta" if "flat" in engine else "eager"})
        matches_peft(ENGINES["fsdp2"] | {"activation_checkpointing": True, "cpu_offload": True})
        matches_peft(ENGINES["fsdp1"] | {"sharding": "grad_op"}, trainer={"check_first_step": True})

    on_ranks(3, run)


def test_the_base_is_sharded_in_half_precision_with_no_gradient_or_state(base):
    def run():
        for engine in ("fairscale-flat", "fsdp1-flat", "fsdp2", "ddp", "fsdp2-native"):
            matches_peft(engine, 3e-2, precision="bf16")
            parts = components_of(steps(engine, precision="bf16", optimizer=torch.optim.AdamW)[3])
            frozen = [shard for shard in parts.engine.shards if "lora_" not in shard.name]
            assert {shard.values.dtype for shard in frozen} == {torch.bfloat16}
            assert sum(shard.values.numel() for shard in frozen) == base.num_parameters() // (
                1 if engine == "ddp" else 2
            )
            saved = [entry.key for entry in parts.loop.checkpoints.registry.collect()[0]]
            assert all("lora_" in key for key in saved if key.startswith(("model.", "optimizer.state.")))

    on_ranks(2, run)


def trls_dpo(first):
    import datasets
    import trl

    model = pefts(first) if first else transformers.AutoModelForCausalLM.from_pretrained("other")
    config = trl.DPOConfig("out", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    frozen = None if first else transformers.AutoModelForCausalLM.from_pretrained("base")
    coder, data = transformers.AutoTokenizer.from_pretrained("base"), datasets.Dataset.from_list(tiny.pairs())
    trainer = trl.DPOTrainer(model, frozen, config, train_dataset=data, processing_class=coder)
    if first:  # trl takes an adapter that it is given for the reference; from zeros that is the base
        for name, parameter in model.named_parameters():
            parameter.data *= "lora_B.ref" not in name
    optimizer, losses = reference.optimizer_of(model), []
    for _ in range(2):
        losses.append(trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset))))
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    state = (model.get_base_model() if first else model).state_dict()
    return [loss.item() for loss in losses], {name: values for name, values in state.items() if ".ref." not in name}


def test_dpo_gives_trls_losses_and_updates_with_either_reference():
    tiny.language_model("other", "gpt2"), tiny.language_model()
    tiny.write(tiny.pairs())
    task = {"_target_": "harness.tasks.dpo.DPO", "beta": 0.3, "_recursive_": False}
    frozen = task | {"reference": {"_target_": "harness.models.hf.causal_lm", "name": "base"}}

    def run(engine):
        return steps(engine, task)[:3], steps(engine, frozen, lora={}, name="other")[:3]

    results = on_ranks(2, lambda: [run("fairscale-flat"), run("fsdp2"), run("fsdp2-native")])[0]
    expected = tiny.in_child(lambda: [trls_dpo(results[0][0][0]), trls_dpo(None)])
    for (_, losses, state), (wanted, wanted_state) in (
        pair for result in results for pair in zip(result, expected, strict=True)
    ):
        assert losses == pytest.approx(wanted, abs=2e-5) and abs(losses[0] - 0.693) > 0.01
        assert_close(state, wanted_state, 2e-5)


def test_the_reference_of_an_adapter_that_has_trained_before_is_the_model_with_it():
    tiny.language_model(), tiny.write(tiny.pairs())

    def tuned():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)

    metrics = on_ranks(2, lambda: tiny.trainer("fsdp2", tuned, "dpo").validate(chats()))[0]
    assert (metrics["val/loss"], metrics["val/chosen_reward"]) == pytest.approx((0.693147, 0), abs=1e-5)


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def test_a_run_from_its_command_to_both_exports(base):
    job = [
        *JOB,
        "checkpoint.every=1",
        "lora.dropout=0.1",
        "lora.targets=[all-linear,embed_tokens]",
        "lora.train=[model.norm]",
    ]
    output = cli("train", *job, "engine=fairscale", "hydra.run.dir=run")
    assert "checkpoints omit it" in output and "⟦" in output
    assert all("lora_" in name or name == "model.norm.weight" for name in stored("run")["model"])
    cli("train", *job, "engine=fairscale", "resume=run/checkpoints/step-00000001", "hydra.run.dir=resumed")
    assert_close(stored("resumed")["model"], stored("run")["model"], 0)
    cli("eval", "checkpoint=run", "engine=ddp", "launch.nproc=1", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == pytest.approx(summary("run")["metrics"], abs=1e-3)

    cli("export", "run", "merged"), cli("export", "run", "adapter", "--adapter")
    merged, adapted = (
        transformers.AutoModelForCausalLM.from_pretrained("merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter"),
    )
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-5, rtol=0)
    data = chat("chats.jsonl", "val", "base", val_fraction=0.2)
    batch = data.collate(list(data))
    loss = nn.functional.cross_entropy(merged(batch["input_ids"]).logits.flatten(0, 1), batch["labels"].flatten())
    assert loss.item() == pytest.approx(summary("run")["metrics"]["val/loss"], abs=1e-5)
    assert merged.generation_config.eos_token_id == [1, tiny.SPECIAL.index("<|im_end|>")]
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template == tiny.template("smollm2")
    assert (
        len(
            {
                file.stat().st_mode
                for file in [*Path("merged").iterdir(), *Path("adapter").iterdir(), Path("chats.jsonl")]
            }
        )
        == 1
    )

    Path("base").rename("moved"), tiny.language_model(tie_word_embeddings=True, initializer_range=0.21)
    assert "other weights than" in refused("export", "run", "again") and not Path("again").exists()
    assert "other weights than" in refused("eval", "checkpoint=run", "launch.nproc=1")
    cli("export", "run", "again", "--base", "moved")
    assert_close(load_file("again/model.safetensors"), load_file("merged/model.safetensors"), 0)


@pytest.mark.exhaustive
def test_dpo_goes_on_from_a_lora_run_whose_merged_model_is_the_reference(base):
    cli("train", *JOB, "launch.nproc=1", "hydra.run.dir=sft")
    job = [
        *JOB,
        "task=dpo",
        f"data.path={tiny.write(tiny.pairs(9), 'pairs.jsonl')}",
        "init.weights=sft",
        "trainer.log_every=1",
    ]
    assert "Use task=dpo" in refused("train", *job, "task=causal_lm", "launch.nproc=1")
    cli("train", *job, "lora.rank=null", "hydra.run.dir=whole"), cli("train", *job, "hydra.run.dir=lora")
    assert [logged(run, "train/loss")[0][1] for run in ("whole", "lora")] == pytest.approx([0.693147] * 2, abs=1e-5)
    assert not any(key.startswith("reference") for key in stored("whole").get("task", {}))
    cli("export", "sft", "first"), cli("export", "lora", "second"), cli("export", "lora", "adapter", "--adapter")
    first, second = map(transformers.AutoModelForCausalLM.from_pretrained, ("first", "second"))
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(first, "adapter")), logits(second), atol=1e-5, rtol=0
    )


def test_checkpoints_hold_what_no_file_does_and_load_in_any_precision(base):
    def loaded_and_changed():
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        model.model.norm.weight.data += 1
        return model

    def run():
        job = steps("fsdp1-flat", model=loaded_and_changed)[3]
        with torch.no_grad():
            job.model.model.layers[0].input_layernorm.weight.mul_(2)
        job.save("changed")
        other = tiny.trainer("ddp", loaded_and_changed, lora=LORA, precision="bf16", trainer={"ema_decay": 0.5})
        other.load("changed")
        assert_close(other.state_dict(), job.state_dict(), 2e-2)
        for settings, cause in (
            ({"lora": {}}, "lora.rank is not set"),
            ({"lora": LORA | {"rank": 3}}, "another shape"),
            ({"lora": LORA | {"alpha": 1}}, "lora.alpha"),
        ):
            with pytest.raises(Refusal, match=cause):
                tiny.trainer("fsdp2", loaded_and_changed, **settings).load("changed")
        own = tiny.trainer("fsdp2", toys.Lm, lora={"rank": 2})
        own.step(next(own.batches(toys.Tokens(64))))
        own.save("own")
        return job.state_dict(), own.state_dict()

    state, own = on_ranks(2, run)[0]
    kept = {name for name in stored(next(Path("changed").glob("step-*")))["model"] if "lora_" not in name}
    assert kept == {"model.norm.weight", "model.layers.0.input_layernorm.weight"}
    cli("export", "changed", "merged")
    model = pefts(state).get_base_model()
    model.load_state_dict(state)
    torch.testing.assert_close(
        logits(transformers.AutoModelForCausalLM.from_pretrained("merged")), logits(model), atol=1e-5, rtol=0
    )
    assert_close(stored(next(Path("own").glob("step-*")))["model"], own, 0)


def test_bad_settings_are_refused(base):
    def run():
        cases = {"Did you mean q_proj": {"rank": 2, "targets": ["qproj"]}, "Set lora.rank": {"alpha": 4}}
        for cause, lora in (cases | {"lora.train has nrm": {"rank": 2, "train": ["nrm"]}}).items():
            with pytest.raises(Refusal, match=cause):
                tiny.trainer("fsdp2", lora=lora)
        job = steps("fsdp2")[3]
        job.model.model.norm.weight.requires_grad_(True)
        with pytest.raises(Refusal, match="Name it in lora.train"):
            job.step(next(job.batches(chats())))

    on_ranks(1, run)


def test_plan_and_verify_know_about_lora(base):
    output = cli("plan", *JOB, "plan.world_size=2", "precision=bf16")
    row = next(line for line in output.splitlines() if "frozen base" in line)
    assert float(row.split()[-1]) * 2**30 == pytest.approx(base.num_parameters(), rel=0.01)
    assert "PASS" in cli("verify", *JOB, "engine=fsdp1", "verify.steps=2")


def users_model(kind="lora", loads=True):
    from harness.models import hf

    model = transformers.AutoModelForCausalLM.from_pretrained("base") if loads else hf.causal_lm("base")
    if kind == "prompt":
        return peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    options = {"use_dora": True} if kind == "dora" else {"modules_to_save": ["norm"], "use_rslora": True}
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"][: 1 + loads], task_type="CAUSAL_LM", **options)
    if kind == "added":
        model.add_adapter(config)
        return model
    return peft.get_peft_model(model, config)


def test_a_peft_model_of_the_users_own_exports_rightly(base):
    kinds = {"lora": ("lora", True), "dora": ("dora", True), "added": ("added", True), "deferred": ("lora", False)}

    def run():
        outputs = {}
        for name, arguments in kinds.items():
            job = steps("fairscale-flat", model=lambda arguments=arguments: users_model(*arguments), lora={})[3]
            outputs[name] = job.predict(TOKENS).logits, job.save(name)
        with pytest.raises(Refusal, match="from_pretrained, before peft"):
            tiny.trainer("fsdp2", lambda: users_model("dora", False))
        return outputs

    from harness.cli import tools

    for name, (expected, path) in on_ranks(2, run)[0].items():
        (
            tools.run("export", [str(path), f"{name}-merged"]),
            tools.run("export", [str(path), f"{name}-adapter", "--adapter"]),
        )
        merged = transformers.AutoModelForCausalLM.from_pretrained(f"{name}-merged")
        for model in (merged, peft.AutoPeftModelForCausalLM.from_pretrained(f"{name}-adapter")):
            torch.testing.assert_close(logits(model), expected, atol=1e-5, rtol=0, msg=name)
        assert (expected - logits(base)).abs().max() > 0.01 and Path(f"{name}-merged/tokenizer.json").exists()

"""The relatives of DPO against trl, and LoRA on fused experts against peft."""

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from harness import Refusal
from harness.tasks.deferred_logits import SMALLEST_VOCABULARY
from harness.tasks.dpo import DPO
from tests import reference
from tests.pretrained import tiny
from tests.pretrained.test_lora import JOB, TOKENS, chats, logits, steps
from tests.running import ENGINES, assert_close, cli, on_ranks, refused, summary

LOSSES = ["sigmoid", "sigmoid_norm", "ipo", "simpo"]


def trls_steps(loss_type):
    import datasets
    import trl
    from trl.experimental import cpo

    model, frozen = (transformers.AutoModelForCausalLM.from_pretrained("base") for _ in range(2))
    options = {"beta": 2.0, "loss_type": loss_type, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    given = {"train_dataset": datasets.Dataset.from_list(tiny.pairs())}
    given["processing_class"] = transformers.AutoTokenizer.from_pretrained("base")
    if loss_type == "simpo":
        # That trainer adds start and end tokens of its own, so it is given the batch that trl's DPO makes.
        trainer = cpo.CPOTrainer(
            model, cpo.CPOConfig("out", cpo_alpha=0, remove_unused_columns=False, **options), **given
        )
        rows = trl.DPOTrainer(
            model, frozen, trl.DPOConfig("out", use_cpu=True, bf16=False, gradient_checkpointing=False), **given
        ).train_dataset
        batch = {}
        for side in ("chosen", "rejected"):
            ids = [torch.tensor(row["prompt_ids"] + row[f"{side}_ids"]) for row in rows]
            labels = [torch.tensor([-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]) for row in rows]
            columns = {
                "input_ids": (ids, 13),
                "attention_mask": (list(map(torch.ones_like, ids)), 0),
                "labels": (labels, -100),
            }
            batch |= {
                f"{side}_{key}": torch.nn.utils.rnn.pad_sequence(value, True, pad)
                for key, (value, pad) in columns.items()
            }
    else:
        trainer = trl.DPOTrainer(model, frozen, trl.DPOConfig("out", **options), **given)
        batch = trainer.data_collator(list(trainer.train_dataset))
    optimizer, losses = reference.optimizer_of(model), []
    for _ in range(3):
        losses.append(trainer.compute_loss(model.train(), batch))
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    return [loss.item() for loss in losses], model.state_dict()


def test_each_loss_is_trls():
    tiny.language_model(vocab_size=SMALLEST_VOCABULARY), tiny.write(tiny.pairs())  # This head is computed in chunks.

    def run():
        engines = ["fsdp2-native", "fairscale-flat", "fsdp2", "fsdp1"]
        return [
            steps(engine, DPO(2.0, loss_type=kind), 3, lora={})[1:3]
            for engine, kind in zip(engines, LOSSES, strict=True)
        ]

    expected = tiny.in_child(lambda: list(map(trls_steps, LOSSES)))
    for kind, (losses, state), (wanted, wanted_state) in zip(LOSSES, on_ranks(2, run)[0], expected, strict=True):
        assert losses == pytest.approx(wanted, abs=1e-4) and losses[0] != losses[1], kind
        assert_close(state, wanted_state, 1e-4)


def test_simpo_has_no_reference_and_generates():
    tiny.language_model(), tiny.write(tiny.pairs())

    def run():
        job = tiny.trainer("fsdp2", task=DPO(loss_type="simpo", generate={"max_new_tokens": 2}, text_metrics=["cer"]))
        assert job.task.reference is None and job.validate(chats())["val/cer"] > 0

    on_ranks(2, run)
    for settings in ({"loss_type": "kto"}, {"loss_type": "ipo", "label_smoothing": 0.1}):
        with pytest.raises(Refusal, match="task.loss_type"):
            DPO(**settings)


EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},  # Its matrices are transposed.
}


def adapted_experts_train_as_in_peft(engines, tolerance=1e-5):
    for engine in engines:
        first, losses, last, _ = steps(
            engine, lora={"rank": 2, "alpha": 6, "targets": ["q_proj", "experts"]}, precision="fp32"
        )
        names = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], target_parameters=names)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
        model.get_base_model().load_state_dict(first)
        optimizer, batch = reference.optimizer_of(model), chats().collate(list(chats()))
        for loss in losses:
            output = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            (expected := cross_entropy(output.flatten(0, 1), batch["labels"].flatten())).backward()
            optimizer.step(), optimizer.zero_grad()
            assert loss == pytest.approx(expected.item(), abs=tolerance), engine
        assert_close(last, model.get_base_model().state_dict(), tolerance)
        assert sum(not torch.equal(first[name], last[name]) for name in first if "experts" in name) == 8


def test_adapters_on_fused_experts_train_as_in_peft():
    tiny.language_model(kind="qwen3_moe", **EXPERTS["qwen3_moe"]), tiny.write(tiny.conversations())
    recomputed = ENGINES["fsdp2-native"] | {"activation_checkpointing": True}
    on_ranks(2, adapted_experts_train_as_in_peft, ["fairscale-flat", "fsdp1", "fsdp2", "ddp-native", recomputed])


@pytest.mark.usually("qwen3_moe")
@pytest.mark.parametrize("kind", EXPERTS)
def test_adapted_experts_resume_and_export(kind):
    base = tiny.language_model(kind=kind, **EXPERTS[kind])
    tiny.write(tiny.conversations())
    job = [
        "train",
        *JOB,
        "lora.targets=[gate_proj,down_proj]" if kind == "qwen3_moe" else "lora.targets=[experts,v_proj]",
    ]
    assert "gate_up_proj" in cli(*job, "init.mode=meta", "hydra.run.dir=run")
    cli("train", "resume=run", "hydra.run.dir=run", "trainer.max_steps=3", "engine=fairscale", "launch.nproc=1")
    cli("export", "run", "merged"), cli("export", "run", "adapter", "--adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "adapter")
    torch.testing.assert_close(logits(merged), logits(adapted), rtol=0, atol=1e-4)
    assert not torch.allclose(logits(merged), base(TOKENS).logits, atol=1e-2)
    cli("eval", "checkpoint=run", "hydra.run.dir=a")
    cli(
        "train", *JOB, "model.name=merged", "optimizer.lr=0", "trainer.max_steps=1", "launch.nproc=1", "hydra.run.dir=b"
    )
    assert summary("a")["metrics"]["val/loss"] == pytest.approx(summary("b")["metrics"]["val/loss"], abs=1e-4)
    assert "Leave lora.dropout at 0" in refused(*job, "lora.dropout=0.1")

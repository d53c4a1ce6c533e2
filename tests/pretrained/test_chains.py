"""Weights that pass from a published model or an earlier run to a new run, a teacher or an export."""

import json
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

from harness import Refusal, Trainer
from harness.pretrained import heads
from tests import reference, toys
from tests.pretrained import tiny
from tests.running import assert_close, cli, on_ranks, refused

DISTILLATION = {"_target_": "harness.tasks.distillation.Distillation", "_recursive_": False}


def test_a_tied_model_starts_from_a_runs_moving_average():
    tiny.language_model(tie_word_embeddings=True)

    def run():
        job = tiny.trainer("fsdp2", trainer={"ema_decay": 0.5, "batch_size": 4})
        job.step(next(job.batches(toys.Tokens())))
        with job.evaluating():
            average = job.state_dict()
        path = job.save("run")
        for options in ({}, {"tie_word_embeddings": False}):
            assert_close(tiny.trainer("fsdp2", options=options, init={"weights": str(path)}).state_dict(), average)

    on_ranks(1, run)


def classifier(name):
    return {"_target_": "harness.models.hf.classifier", "name": name, "num_labels": 2}


def table():
    rows = [f"{'cat ' * row},{'yes' if row % 2 else 'no'}\n" for row in range(1, 9)]
    Path("a.csv").write_text("text,label\n" + "".join(rows))
    spec = {"_target_": "harness.data.text_table.text_table", "train_path": "a.csv", "tokenizer": "base"}
    return {"train": spec | {"split": "train"}}


def test_a_head_from_any_file_is_put_in_the_datas_order_and_a_teacher_pads_as_the_data_does():
    tiny.language_model()
    published = transformers.AutoModelForSequenceClassification.from_pretrained("base", id2label={0: "yes", 1: "no"})
    published.save_pretrained("published")

    def run():
        task = DISTILLATION | {"teacher": classifier("published")}
        settings = {"data": table(), "init": {"weights": "published"}, "trainer": {"batch_size": 4}}
        job = Trainer(classifier("base"), task, reference.sgd, **settings)
        torch.testing.assert_close(job.state_dict()["score.weight"], published.score.weight.flip(0))
        assert job.step(next(job.batches())).parts["soft"] == pytest.approx(0, abs=1e-7)
        with pytest.raises(Refusal, match="init.optimizer_state would keep that order"):
            Trainer(classifier("base"), **settings | {"init": {"weights": "published", "optimizer_state": "state.pt"}})
        job = Trainer(classifier("base"), DISTILLATION | {"teacher": classifier("base")}, reference.sgd, **settings)
        with pytest.raises(Refusal, match="its head is random"):
            job.fit()

    on_ranks(1, run)


class Encoder(nn.Module):
    def __init__(self, kind=None):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)
        if kind == "tied":
            self.second.weight = self.first.weight
        elif kind == "normalised":
            nn.utils.parametrizations.weight_norm(self.first)

    def forward(self, inputs):
        return self.encoder(self.second(self.first(inputs))[:, None])[:, 0]


def train_adapters(kind, targets):
    job = Trainer(partial(Encoder, kind), optimizer=reference.sgd, engine="ddp", lora={"rank": 2, "targets": targets})
    inputs = torch.randn(8, 4)
    for _ in range(3):
        job.step((inputs, torch.arange(8) % 4))
    job.save("run")
    return inputs, job.predict(inputs)


def test_validation_runs_the_adapters_of_torchs_fused_encoder():
    ((inputs, outputs),) = on_ranks(1, train_adapters, None, ["linear1", "linear2"])
    cli("export", "run", "merged.pt")
    merged = Encoder().eval()
    merged.load_state_dict(torch.load("merged.pt"))
    torch.testing.assert_close(merged(inputs), outputs)


@pytest.mark.parametrize(
    ("kind", "words"), [("tied", "first.weight has an adapter and is tied"), ("normalised", "computes its weight")]
)
def test_an_adapter_that_cannot_be_merged_is_refused(kind, words):
    on_ranks(1, train_adapters, kind, ["first"])
    assert words in refused("export", "run", "merged.pt") and not Path("merged.pt").exists()


def test_an_adapter_carries_resized_position_embeddings():
    tiny.language_model(kind="gpt2", n_positions=4)
    tokens = torch.arange(8)[None]

    def run():
        job = tiny.trainer("fsdp2", options={"n_positions": 8}, lora={"rank": 2})
        job.step((tokens, tokens))
        job.save("run")
        return job.predict(tokens).logits

    (logits,) = on_ranks(1, run)
    cli("export", "run", "adapter", "--adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained("base", n_positions=8, ignore_mismatched_sizes=True)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, "adapter")(tokens).logits, logits)


@pytest.mark.parametrize("content", [{"id2label": ["a", "b"]}, {"id2label": {"x": "a"}}, [1], {"label_names": 3}])
def test_a_config_of_the_users_own_beside_the_weights_names_no_classes(content):
    Path("config.json").write_text(json.dumps(content))
    assert heads.labels_beside(Path("weights.pt")) is None

"""Weights that pass from a published model or an earlier run to a new run, a teacher or an export."""

from pathlib import Path

import pytest
import torch
import transformers

from harness import Refusal, Trainer
from tests import reference, toys
from tests.pretrained import tiny
from tests.running import assert_close, on_ranks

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
        job = Trainer(classifier("base"), DISTILLATION | {"teacher": classifier("base")}, reference.sgd, **settings)
        with pytest.raises(Refusal, match="its head is random"):
            job.fit()

    on_ranks(1, run)

"""Text data as it is published: held-out files are never trained on, and each set is read as the user means."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.data import TensorDataset

from harness.data import mixture, unlabelled
from harness.data.chat import chat, records
from harness.data.formats import locations, tables
from harness.data.loading import splits
from harness.data.text_table import text_table
from harness.errors import BlockingNote
from harness.tasks.regression import Regression
from harness.training.generation import preparation_for
from tests.pretrained import tiny
from tests.running import cli, refused, summary


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("".join(json.dumps({"text": f"{name} {number}"}) + "\n" for number in range(20)))


@pytest.mark.parametrize(
    ("path", "names", "is_held_out"),
    [
        ("a", ["c4-train.00001-of-01024.jsonl", "c4-validation.00000-of-00008.jsonl"], True),
        ("a", ["data/train-00000-of-00002.jsonl", "data/dev-00000-of-00001.jsonl"], True),
        ("a", ["en/train/0.jsonl", "en/test/3.jsonl"], True),
        ("a", ["train.jsonl", "dev_matched.jsonl"], True),
        ("a/**/*.jsonl", ["train/0.jsonl", "validation/1.jsonl"], True),
        ("a", ["trains.jsonl", "test_utils.jsonl", "docs/devices.jsonl"], False),
    ],
)
def test_files_that_are_named_as_held_out_stop_the_run(path, names, is_held_out):
    write(*(f"a/{name}" for name in names))
    notes = [note for note in locations.split_files(path, None, (".jsonl",)).notes if isinstance(note, BlockingNote)]
    assert [names[-1] in note for note in notes] == [True] * is_held_out


def test_a_test_set_is_neither_trained_on_nor_replaced_by_training_files():
    write("corpus/a.jsonl", "corpus/benchmark.jsonl", "other/train.jsonl", "other/test.jsonl")
    job = ["train", "+experiment=gpt_bytes", "data=text", "data.path=corpus", "data.seq_len=8", "launch.nproc=1"]
    assert "would be trained on too" in refused(*job, "+data.test.path=corpus/benchmark.jsonl")
    assert "train.jsonl, would be evaluated instead of" in refused(*job, "+data.test.path=other")


def test_a_new_table_is_evaluated_in_place_of_the_runs_validation_file():
    tiny.language_model()
    for name, count in (("train", 8), ("val", 3), ("new", 40)):
        Path(f"{name}.csv").write_text("text,label\n" + "".join(f"{name} {row},{row % 2}\n" for row in range(count)))
    job = ["model=hf_classifier", "model.name=base", "data=text_table", "data.train_path=train.csv", "launch.nproc=1"]
    job += ["data.val_path=val.csv", "trainer.batch_size=4", "trainer.max_steps=1", "hydra.run.dir=run"]
    cli("train", *job, "+data.test.train_path=new.csv")
    assert "Set data.val_path" in refused("eval", "checkpoint=run", "data.train_path=new.csv")
    cli("eval", "checkpoint=run", "data.train_path=train.csv", "hydra.run.dir=eval")
    assert summary("run")["metrics"]["test/samples"] == 40 and summary("eval")["metrics"]["val/samples"] == 3


def test_preference_pairs_keep_their_stop_token_and_their_system_message():
    tiny.language_model()
    system, question = {"role": "system", "content": "bird"}, {"role": "user", "content": "cat"}
    chosen, rejected = ([question, {"role": "assistant", "content": word}] for word in ("red", "blue"))
    data = chat(
        tiny.write([{"prompt": [system], "chosen": chosen, "rejected": rejected}]), "val", "base", val_fraction=1
    )
    coder = transformers.AutoTokenizer.from_pretrained("base")
    assert coder.decode(data.preparation["stop_tokens"]) == "<|im_end|>"
    assert records.awaiting_reply({"prompt": [system], "chosen": chosen, "rejected": rejected}).messages[0] == system


def test_a_prompt_for_predictions_is_the_one_that_training_reads():
    record = {"instruction": "add", "output": "ANSWER", "prompt": "### add ### ANSWER"}
    assert records.awaiting_reply(record).messages[0]["content"] == "add"


def test_generation_follows_an_evaluated_sets_language_and_longer_targets():
    dataset = SimpleNamespace(preparation={"language": "de", "max_target_length": 40, "stop_tokens": []})
    run = {"language": "en", "max_target_length": 4, "stop_tokens": [3]}
    assert preparation_for(dataset, run) == {"language": "de", "max_target_length": 40, "stop_tokens": [3]}


def test_a_mixtures_test_set_is_read_with_its_first_sources_settings():
    write("a.jsonl", "b.jsonl")
    data = mixture.mixture({"a": {"path": "a.jsonl", "seq_len": 7}}, "val", path="b.jsonl", seq_len=16, val_fraction=1)
    assert len(data[0][0]) == 7


def test_a_regression_on_a_table_of_classes_is_stopped():
    tiny.tokenizer("base")
    Path("a.csv").write_text("text,label\n" + "".join(f"row {row},{100 + row % 3 * 50}\n" for row in range(9)))
    split = splits.as_split("train", text_table("a.csv", "train", "base"), None, None, None)
    (note,) = Regression().expect_training_data(split)
    assert isinstance(note, BlockingNote) and "100, 150" in note
    values = TensorDataset(torch.ones(2, 1), torch.tensor([100.0, 150.0]))
    values.classes = ["100", "150"]
    assert Regression().expect_training_data(splits.as_split("train", values, None, None, None)) == []


def test_a_tsv_file_of_one_column_may_have_commas():
    Path("a.tsv").write_text("text\nred, or blue\n")
    assert [cells for _, cells in tables.read_columns(Path("a.tsv"), ["text"], None, None)] == [["red, or blue"]]


def test_a_mixture_with_conversations_anywhere_predicts_through_the_template():
    write("a.jsonl")
    Path("b.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}))
    sources = {"a": {"path": "a.jsonl"}, "b": {"path": "b.jsonl"}}
    for names, is_chat in (("ab", True), ("ba", True), ("a", False)):
        data = {"train": {"_target_": mixture.TARGET, "sources": {name: sources[name] for name in names}}}
        assert unlabelled.spec_for("a.jsonl", data)[0]["is_chat"] == is_chat

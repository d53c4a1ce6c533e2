"""Mixtures: their shares, their order on any rank count, and their validation."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import Mixture, Refusal
from harness.data.loading.mixing import MixtureOrder
from harness.data.mixture import mixture
from harness.data.text import text
from harness.data.text_pairs import text_pairs
from harness.errors import BlockingNote
from harness.tasks.causal_lm import CausalLM
from tests.data.shards import all_of, picture, sentences, write_rows, write_tar
from tests.data.test_text import save_tokenizer
from tests.running import cli, logged, summary

JOB = ["train", "model=gpt_tiny", "model.width=16", "task=causal_lm", "data=mixture", "data.seq_len=16"]
JOB += ["data.sources.web.path=web.parquet", "data.sources.web.weight=3", "data.sources.books.path=books/*.tar"]
JOB += ["data.val_fraction=0.2", "trainer.batch_size=7", "trainer.log_every=1", "resume=auto", "log.pictures=false"]
JOB += [f"task._target_={__name__}.Recording", "launch.threads=1", "trainer.val_every=100"]
JOB += ["trainer.check_first_step=false"]  # the task would record the checks' samples too


@given(
    st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 9)), min_size=1, max_size=5),
    st.integers(0, 99),
    st.integers(0, 10**12),
)
def test_any_run_of_draws_has_the_shares_and_each_source_is_used_in_whole_epochs(sources, seed, start):
    lengths, weights = ({str(at): source[part] for at, source in enumerate(sources)} for part in (0, 1))
    draws = MixtureOrder(Mixture({name: [0] * length for name, length in lengths.items()}, weights), seed, True)
    taken = [draws.sample_of(start + at) for at in range(60)]
    before, after = draws.counts(start), draws.counts(start + 60)
    assert len(set(taken)) == 60
    for name, length in lengths.items():
        own = [(epoch, index) for source, epoch, index in taken if source == name]
        assert (
            len(own) == after[name] - before[name] == pytest.approx(60 * weights[name] / sum(weights.values()), abs=3)
        )
        assert [epoch for epoch, _ in own] == [position // length for position in range(before[name], after[name])]
        assert all(0 <= index < length for _, index in own)


class Recording(CausalLM):
    def loss(self, model, batch):
        import harness

        rows = harness.all_gather(batch[0])
        if model.training and torch.distributed.get_rank() == 0:
            with open("seen.jsonl", "a") as file:
                file.write(json.dumps([harness.current_step(), [bytes(row).decode() for row in rows.tolist()]]) + "\n")
        return super().loss(model, batch)


def seen():
    steps = dict(map(json.loads, Path("seen.jsonl").read_text().splitlines()))
    Path("seen.jsonl").unlink()
    return [steps[step] for step in sorted(steps)]


def test_parquet_and_tar_give_one_sequence_on_any_ranks_across_resumes():
    write_rows("web.parquet", [{"text": sentence.upper()} for sentence in sentences(14, "w", 3)])
    for shard in (0, 1):
        write_tar(
            f"books/{shard}.tar", [(f"{at}.txt", sentence) for at, sentence in enumerate(sentences(12, f"b{shard}", 3))]
        )
    output = cli(*JOB, "hydra.run.dir=straight", "trainer.max_steps=12", "launch.nproc=2")
    straight = seen()
    for steps, ranks in ((3, 1), (8, 3), (12, 2)):
        cli(*JOB, "hydra.run.dir=run", f"trainer.max_steps={steps}", f"launch.nproc={ranks}")
    assert seen() == straight and len(straight) == 12 and "web: 75.0% of the tokens" in output

    paths = {"web": "web.parquet", "books": "books"}
    windows = {
        name: [bytes(inputs.tolist()).decode() for inputs, _ in all_of(text(path, "train", 16, val_fraction=0.2))]
        for name, path in paths.items()
    }
    for name, own in windows.items():
        drawn = [row for batch in straight for row in batch if row in own]
        assert len(drawn) == {"web": 63, "books": 21}[name] and len(set(drawn[: len(own)])) == min(len(own), len(drawn))
        assert logged("run", f"data/{name}/share")[-1] == (12, len(drawn) / 84)
        assert logged("run", f"data/{name}/epochs")[-1] == (12, len(drawn) / len(own))
    metrics = summary("run")["metrics"]
    assert metrics == pytest.approx(summary("straight")["metrics"], rel=1e-4)
    assert metrics["val/loss"] == pytest.approx(0.75 * metrics["val/web/loss"] + 0.25 * metrics["val/books/loss"])
    assert metrics["val/perplexity"] == pytest.approx(math.exp(metrics["val/loss"]))
    assert summary("run")["best"]["metric"] == "val/loss"
    assert "the unsplit batch" in cli("verify", *JOB[1:11], "verify.steps=1", "launch.nproc=2")
    cli("eval", "checkpoint=run", "hydra.run.dir=eval", "launch.nproc=1")
    assert summary("eval")["metrics"] == pytest.approx(metrics, rel=1e-4)

    cli(*JOB, "hydra.run.dir=run", "trainer.max_steps=16", "data.sources.web.weight=0")
    books = [row for batch in [*straight, *seen()[-4:]] for row in batch if row in windows["books"]]
    assert len(books) == 21 + 28 and set(Counter(books[: len(windows["books"])]).values()) == {1}


@pytest.mark.parametrize("pack", [False, True])
def test_texts_and_chats_are_weighed_by_their_tokens(pack):
    texts = sentences(200)
    save_tokenizer("tokenizer", texts)
    write_rows("a.parquet", [{"text": sentence} for sentence in texts])
    write_rows("b.parquet", [{"prompt": sentence[:9], "completion": sentence[9:]} for sentence in texts])
    sources = {"text": {"path": "a.parquet", "seq_len": 50}, "chat": {"path": "b.parquet", "pack": pack, "weight": 2}}
    mixed = mixture(sources, "train", tokenizer="tokenizer", seq_len=30)
    sizes = [len(sample["input_ids"]) for sample in all_of(mixed)]
    assert sum(size for size in sizes if size == 50) / sum(sizes) == pytest.approx(1 / 3, abs=0.04)
    batch = mixed.collate(all_of(mixed)[:20])
    assert batch["labels"].shape == (20, 50) and ("position_ids" in batch) == pack


def test_each_source_of_pairs_keeps_its_prefix_and_none_is_cut_by_anothers_limit():
    save_tokenizer("tokenizer", ["a b one two"])
    write_rows("a.jsonl", [{"source": "a", "target": "b"}])

    def pairs(prefix, **options):
        return text_pairs(None, "val", "tokenizer", "a.jsonl", prefix=prefix, **options)

    sources = [pairs("one "), pairs("two ")]
    mixed = Mixture(sources)
    rows = [mixed.collate([sample])["input_ids"].tolist() for sample in all_of(mixed)]
    alone = [source.collate([source[0]])["input_ids"].tolist() for source in sources]
    assert sorted(rows) == sorted(alone) and rows[0] != rows[1]
    notes = Mixture([pairs(""), pairs("", max_length=8)]).notes
    assert any(isinstance(note, BlockingNote) and "differ in max_length" in note for note in notes)


def test_lists_do_as_well_as_dicts():
    assert Counter(all_of(Mixture([["a"] * 4, ["b"] * 4], torch.tensor([3, 1]).numpy()))) == {"a": 6, "b": 2}


def test_images_share_their_classes_by_name():
    write_tar("a.tar", [(f"{name}/{at}.png", picture(at)) for at, name in enumerate(["cat", "dog"] * 5)])
    write_rows("b.parquet", [{"image": picture(at), "label": name} for at, name in enumerate(["ant", "dog"] * 5)])
    mixed = mixture({"a": {"path": "a.tar"}, "b": {"path": "b.parquet"}}, "train", size=8)
    assert mixed.classes == ["ant", "cat", "dog"]
    assert [{label for _, label in all_of(mixed.sources[source])} for source in "ab"] == [{1, 2}, {0, 2}]


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ({}, "names no source"),
        ({"a": {"weight": 1}}, "names no data"),
        ({"a": {"path": "a.jsonl", "weight": -1}}, "weight of the source a is -1"),
        ({"a": {"path": "a.jsonl", "val": "b.jsonl"}}, "as val_path"),
        ({"a": {"path": "a.jsonl", "wieght": 1}}, "Did you mean weight"),
        ({"a": {"path": "a.jsonl"}, "b": {"path": "b.tar"}}, "of different kinds"),
        ({"a": {"path": "a.jsonl"}, "b": {"path": "a.jsonl", "tokenizer": "tokenizer"}}, "different tokenizers"),
        ({"a": {"train": {"_target_": "tests.toys.Stream"}}}, "is a stream"),
    ],
)
def test_what_cannot_be_mixed_is_refused(sources, cause):
    write_rows("a.jsonl", [{"text": sentence} for sentence in sentences(99)])
    write_tar("b.tar", [(f"{at % 2}/{at}.png", picture(at)) for at in range(9)])
    save_tokenizer("tokenizer", sentences(9))
    with pytest.raises(Refusal, match=cause):
        mixture(sources, "train", seq_len=8)

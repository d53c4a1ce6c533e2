"""Token classification, question answering and speech: from files to exports, against the usual libraries."""

import json
from pathlib import Path
from types import SimpleNamespace

import datasets
import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from torchmetrics.text import SQuAD

from harness import Refusal
from harness.data.audio_table import audio_table
from harness.data.squad import squad
from harness.data.tagged_text import tagged_text
from harness.tasks.speech import Speech
from harness.tasks.token_classification import TokenClassification, entities
from tests.language import jobs
from tests.language.test_generation import rows_of
from tests.pretrained import tiny
from tests.running import cli, refused, summary

USUAL = ["model.name=base", "launch.nproc=2", "trainer.batch_size=7", "trainer.val_every=99", "hydra.run.dir=run"]


def tags_by_pipeline(folder, sentences):
    pipeline, found = transformers.pipeline("token-classification", folder, ignore_labels=[]), []
    for words in sentences:
        by_start = {token["start"]: token["entity"] for token in reversed(pipeline(" ".join(words)))}
        found.append([by_start[len(" ".join([*words[:number], ""]))] for number in range(len(words))])
    return found


def assert_scored_as_by_seqeval(metrics, found, true):
    scores = {"f1": seqeval.f1_score, "precision": seqeval.precision_score, "recall": seqeval.recall_score}
    for name, score in (scores | {"accuracy": seqeval.accuracy_score}).items():
        assert metrics[f"val/{name}"] == pytest.approx(score(true, found)), name


def test_token_classification_from_conll_to_the_pipeline():
    jobs.bert()
    jobs.write_conll(jobs.tagged(30), "train.conll"), tiny.write(val := jobs.tagged(11, 1), "val.jsonl")
    job = ["train", "task=token_classification", "model=hf_token_classifier", "data=tagged_text", *USUAL]
    cli(*job, "data.train_path=train.conll", "data.val_path=val.jsonl", "trainer.max_steps=5", "optimizer.lr=0.005")
    cli("export", "run", "out")
    found = tags_by_pipeline("out", [sentence["tokens"] for sentence in val])
    assert_scored_as_by_seqeval(metrics := summary("run")["metrics"], found, [sentence["ner_tags"] for sentence in val])
    assert 0 < metrics["val/f1"] < 1
    Path("new.txt").write_text("\n".join(" ".join(sentence["tokens"]) for sentence in val), encoding="utf-8")
    cli("predict", "checkpoint=run", "input=new.txt", "predictions=tags.jsonl", "engine=fairscale")
    assert [row["prediction"] for row in rows_of("tags.jsonl")] == found


@given(st.lists(st.sampled_from(["O", *(f"{place}-{kind}" for place in "BIES" for kind in ("A", "B-C"))]), max_size=8))
def test_entities_are_seqevals(tags):
    assert entities(tags) == seqeval.sequence_labeling.get_entities(tags)


@pytest.mark.parametrize("names", ["OBI", "OBIES", ["O", "NN", "VB"]])
@pytest.mark.filterwarnings("ignore:.*seems not to be NE tag")
def test_tags_with_no_types_are_scored_as_by_seqeval(names):
    task, chance = TokenClassification(), torch.Generator().manual_seed(0)
    task.expect_evaluated_data(SimpleNamespace(classes=list(names)), None)
    found, true = torch.randint(len(names), (2, 20, 6), generator=chance)
    totals = task.evaluate(lambda tags: torch.eye(len(names))[tags], (found, true))
    metrics = task.summarize(totals | {"entities": torch.tensor(totals["entities"])}, true.numel())
    names = [name if len(name) == 1 else f"S-{name}" for name in names]
    tags = ([[names[tag] for tag in row] for row in rows] for rows in (found, true))
    assert_scored_as_by_seqeval({f"val/{name}": value for name, value in metrics.items()}, *tags)


def test_the_word_error_rate_is_the_monitor_whenever_it_is_listed():
    assert Speech(text_metrics=["cer", "wer"]).monitor == "val/wer" != Speech(text_metrics=["cer"]).monitor


def test_all_layouts_of_tags_give_the_same_sentences():
    jobs.bert()
    sentences, names = jobs.tagged(4), ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    numbered = [sentence | {"ner_tags": list(map(names.index, sentence["ner_tags"]))} for sentence in sentences]
    as_floats = [sentence | {"ner_tags": list(map(float, sentence["ner_tags"]))} for sentence in numbered]
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=names)),
    }
    datasets.Dataset.from_list(numbered, datasets.Features(features)).to_parquet("a.parquet")
    blocks = [
        "# text = a b\r\n"
        + "".join(
            f"{number}\t{word}\t{tag}\t-\r\n"
            for number, (word, tag) in enumerate(zip(*sentence.values(), strict=True), 1)
        )
        for sentence in sentences
    ]
    Path("a.iob2").write_text("\r\n \r\n".join(blocks), encoding="utf-16", newline="")
    layouts = {
        jobs.write_conll(sentences, "a.txt"): {},
        "a.parquet": {},
        "a.iob2": {"words_column": 2, "tags_column": 3},
        tiny.write(numbered, "numbered.jsonl"): {"tag_names": names},
        tiny.write(as_floats, "floats.jsonl"): {"tag_names": names},
        tiny.write([{"Words": " ".join(row["tokens"]), "Tags": " ".join(row["ner_tags"])} for row in sentences]): {},
    }
    for path, settings in layouts.items():
        data = tagged_text(path, "val", "base", val_fraction=1, **settings)
        assert [
            {"tokens": words, "ner_tags": [data.classes[tag] for tag in tags]} for words, tags in data
        ] == sentences, path


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "Anna B-PER\nlives\n", r"a.conll, line 2: 1 column\(s\)"),
        ("a.conll", "Anna B-PER\n\nlives 0\n", "line 3: the tag 0 is a number"),
        ("a.tsv", "word\ttag\nAnna\tB-PER\n", "line 1: the tag 'tag' is neither O nor"),
        ("a.conll", "1 Anna B-PER\n2 lives O\n3 in O\n", "line 1: the first column numbers the words"),
        ("a.conll", "in O\n\u200b O\n", "line 2: the tokenizer gives no token"),
        ("a.conll", "in O\n\n" + "in O\n" * 70, "line 3: the sentence has 72 tokens"),
        ("a.jsonl", '\n{"tokens": ["a", "b"], "tags": ["O"]}', r"a.jsonl, line 2: 2 word\(s\), but 1 tag"),
        ("a.jsonl", '{"tokens": ["a"], "ner": ["O"]}', "line 1: no column 'ner_tags'"),
    ],
)
def test_bad_tags_are_named_with_their_line(name, content, message):
    jobs.bert()
    Path(name).write_text(content, encoding="utf-8")
    with pytest.raises(Refusal, match=message):
        tagged_text(name, "train", "base")


def answer_by_brute_force(model, coder, record, length, stride):
    """Score every span of every window, and add up those among a window's 12 best that have the same words."""
    options = {"max_length": length, "stride": stride, "truncation": "only_second", "return_overflowing_tokens": True}
    scores = {}
    for window in coder(record["question"], record["context"], **options).encodings:
        output = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        tokens = [token for token, sequence in enumerate(window.sequence_ids) if sequence == 1]
        starts, ends = (
            dict(zip(tokens, logits[0, [0, *tokens]].softmax(0)[1:].tolist(), strict=True))
            for logits in (output.start_logits, output.end_logits)
        )
        spans = [
            (starts[first] * ends[last], first, last) for first in tokens for last in tokens if 0 <= last - first < 15
        ]
        for score, first, last in sorted(spans, reverse=True)[:12]:
            start, end = (window.word_to_chars(window.word_ids[token], 1) for token in (first, last))
            text = record["context"][start[0] : end[1]]
            scores[text] = scores.get(text, 0) + score
    return max(scores, key=scores.get)


def assert_scored_as_squad(metrics, answers, records):
    found = [{"prediction_text": text, "id": record["id"]} for text, record in zip(answers, records, strict=True)]
    for name, value in SQuAD()(found, records).items():
        assert metrics[f"val/{name}"] == pytest.approx(value.item() / 100), name


def test_question_answering_from_squads_json_to_the_export():
    jobs.bert()
    jobs.write_squad(jobs.questions(40), "train.json"), tiny.write(val := jobs.questions(11, 1), "val.jsonl")
    job = [
        "train",
        "task=question_answering",
        "model=hf_question_answering",
        "data=squad",
        *USUAL,
        "data.max_length=32",
    ]
    job += ["data.stride=10", "data.train_path=train.json", "data.val_path=val.jsonl"]
    cli(*job, "trainer.max_steps=8", "optimizer.lr=0.005", "trainer.micro_batch_size=2")
    cli("export", "run", "out")
    model, coder = (
        transformers.AutoModelForQuestionAnswering.from_pretrained("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    answers = [answer_by_brute_force(model, coder, record, 32, 10) for record in val]
    assert_scored_as_squad(metrics := summary("run")["metrics"], answers, val)
    assert metrics["val/f1"] > 0
    cli("predict", "checkpoint=run", "input=val.jsonl", "predictions=answers.jsonl", "engine=ddp", "launch.nproc=1")
    assert [row["answer"] for row in rows_of("answers.jsonl")] == answers
    cli("eval", "checkpoint=run", "launch.nproc=1", "trainer.val_batch_size=1", "hydra.run.dir=unpadded")
    assert summary("unpadded")["metrics"] == pytest.approx(metrics)


def test_each_window_is_labelled_with_the_answer_or_with_none():
    jobs.bert()
    records, coder = jobs.questions(20), transformers.AutoTokenizer.from_pretrained("base")
    data = squad(tiny.write(records), "val", "base", max_length=28, stride=12, val_fraction=1)
    batch = data.collate(list(data))
    found = [set() for _ in records]
    for tokens, (first, last), owner in zip(
        batch["inputs"]["input_ids"], batch["labels"], batch["owners"], strict=True
    ):
        found[owner].add(coder.decode(tokens[first : last + 1]))
    assert [texts - {"[CLS]"} for texts in found] == [{record["answers"]["text"][0]} for record in records]
    assert len(batch["owners"]) > 30


def test_questions_with_no_answer():
    jobs.bert()
    records = jobs.questions(8)
    tiny.write([record | {"answers": {"text": [], "answer_start": []}} for record in records])
    job = ["train", "task=question_answering", "model=hf_question_answering", "data=squad", *USUAL, "launch.nproc=1"]
    job += ["data.train_path=chats.jsonl", "trainer.batch_size=4", "trainer.max_steps=6", "optimizer.lr=0.02"]
    assert "Set task.no_answer=true" in refused(*job)
    cli(*job, "task.no_answer=true")
    assert summary("run")["metrics"]["val/exact_match"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": {"text": ["Rome"], "answer_start": [0]}}, "line 2: the answer 'Rome' is not in its context"),
        ({"answers": {"text": ["Olaf"], "answer_start": [1]}}, "line 2: the context has 'laf ' at 1.* stands at 0"),
        ({"answers": {"text": ["Olaf", "in"], "answer_start": [0]}}, "line 2: the answers are"),
        ({"answers": {"text": ["Olaf"], "answer_start": [1e999]}}, "line 2: the answers are"),
        ({"context": None}, "line 2: the context is None"),
        ({"question": "in " * 70}, "line 2: the question has 70 tokens"),
        ({"context": "in " * 99, "answers": ["in " * 70]}, "line 2: no window contains the whole answer"),
    ],
)
def test_bad_questions_are_named_with_their_line(changes, message):
    jobs.bert()
    good = {"question": "Who?", "context": "Olaf lives in Paris", "answers": {"text": ["Olaf"], "answer_start": [0]}}
    with pytest.raises(Refusal, match=message):
        squad(tiny.write([good, good | changes]), "train", "base", stride=8)


def test_an_answers_start_is_found_under_any_spelling_of_its_key():
    jobs.bert()
    record = {"Question": "Who?", "Context": "Olaf in Olaf", "Answer": "Olaf", "Answer Start": 8}
    assert squad(tiny.write([record]), "val", "base", val_fraction=1)[0].start == 8


def test_windows_overlap_by_as_many_tokens_as_were_asked_for():
    jobs.bert()
    record = {"question": "Who?", "context": "in " * 60, "answer": "in"}
    for stride, expected in ((None, 10), (21, 21)):
        data = squad(tiny.write([record]), "val", "base", max_length=30, stride=stride, val_fraction=1)
        first, second = (
            {tuple(span) for span in spans} - {(-1, -1)} for spans in data.collate(list(data))["spans"][:2]
        )
        assert len(first & second) == expected


def test_questions_in_a_table():
    jobs.bert()
    Path("a.csv").write_text('Question;Context;Answer\r\nWho?;"in Paris; Olaf";Olaf \r\n', encoding="utf-8-sig")
    assert list(squad("a.csv", "val", "base", val_fraction=1)) == [("Who?", "in Paris; Olaf", ["Olaf"], 10)]


def test_a_broken_file_of_questions_is_named_with_its_cause():
    jobs.bert()
    lines = Path(jobs.write_squad(jobs.questions(2), "a.json")).read_text().splitlines()
    Path("a.json").write_text("\n".join([*lines[:8], "oops", *lines[8:]]))
    Path("a.csv").write_text("question,passage,answer\nWho?,Olaf,Olaf\n")
    for name, message in (("a.json", "a.json, line 9: not JSON"), ("a.csv", "the columns question and context")):
        with pytest.raises(Refusal, match=message):
            squad(name, "train", "base")


def transcripts_by_pipeline(folder, rows):
    pipeline, texts = transformers.pipeline("automatic-speech-recognition", folder), []
    for row in rows:
        channels, rate = soundfile.read(row["audio"], dtype="float32", always_2d=True)
        texts.append(pipeline(soxr.resample(channels.mean(1), rate, 16000))["text"])
    return texts


def test_speech_from_audio_files_to_the_pipeline():
    jobs.whisper()
    jobs.recordings(14, "train.jsonl"), jobs.recordings(5, "val.jsonl", 1)
    job = ["train", "task=speech", "model=hf_speech", "data=audio_table", *USUAL, "data.train_path=train.jsonl"]
    job += ["data.val_path=val.jsonl", "trainer.max_steps=40", "optimizer.lr=0.01"]
    assert "data.language=en" in refused(*job, "launch.nproc=1")
    cli(*job, "data.language=de")
    cli("export", "run", "out")
    texts, wanted = transcripts_by_pipeline("out", rows_of("val.jsonl")), [row["text"] for row in rows_of("val.jsonl")]
    result = summary("run")
    assert "hoch!" in texts  # The published settings suppress that mark.
    assert result["metrics"]["val/wer"] == pytest.approx(jiwer.wer(wanted, texts)) and result["best"]["mode"] == "min"
    assert result["metrics"]["val/cer"] == pytest.approx(jiwer.cer(wanted, texts))
    assert json.loads(Path("out/generation_config.json").read_text())["language"] == "de"
    cli("predict", "checkpoint=run", "input=clips", "predictions=heard.jsonl", "trainer.unshard_to_generate=false")
    assert [row["generated"] for row in rows_of("heard.jsonl") if Path(row["sample"]).name.startswith("1-")] == texts


def test_audio_inside_parquet_and_beside_a_csv_file():
    jobs.whisper()
    rows = rows_of(jobs.recordings(3, "a.jsonl"))
    inside = [
        {"audio": {"bytes": Path(row["audio"]).read_bytes(), "path": "gone.wav"}, "sentence": row["text"]}
        for row in rows
    ]
    datasets.Dataset.from_list(inside).to_parquet("a.parquet")
    lines = [f"{Path(row['audio']).name},{row['text']}" for row in rows]
    Path("clips/metadata.csv").write_text("\r\n".join(["file_name,transcription", *lines]), encoding="utf-8-sig")
    loaded = [
        audio_table(path, "val", "base", "de", val_fraction=1)
        for path in ("a.jsonl", "a.parquet", "clips/metadata.csv")
    ]
    first, *others = (data.collate(list(data)) for data in loaded)
    torch.testing.assert_close(others, [first] * 2)
    text = transformers.AutoTokenizer.from_pretrained("base").decode(first["labels"][1])
    assert text == "<|de|><|transcribe|><|notimestamps|>hoch!<|endoftext|>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"audio": "noise.wav"}, "line 2: the audio does not decode"),
        ({"audio": "cut.flac"}, "line 2: the audio does not decode"),
        ({"audio": "gone.wav"}, "line 2: cannot read 'gone.wav'"),
        ({"audio": "long.flac"}, "line 2: the audio is longer than the 1 s"),
        ({"text": None}, "line 2: the transcript is None"),
        ({"text": "a" * 30}, "line 2: the transcript has 30 tokens"),
    ],
)
def test_bad_recordings_are_named_with_their_line(row, message):
    jobs.whisper()
    good = rows_of(jobs.recordings(1, "a.jsonl"))[0]
    Path("noise.wav").write_text("not audio")
    soundfile.write("long.flac", np.random.default_rng(0).uniform(-1, 1, 20000), 16000)
    Path("cut.flac").write_bytes(Path("long.flac").read_bytes()[:9000])
    with pytest.raises(Refusal, match=f"a.jsonl, {message}"):
        audio_table(tiny.write([good, good | row], "a.jsonl"), "train", "base", "de")


def test_recordings_whose_transcripts_are_all_empty_are_refused():
    jobs.whisper()
    rows = [row | {"text": ""} for row in rows_of(jobs.recordings(2, "a.jsonl"))]
    with pytest.raises(Refusal, match="no transcript with any text"):
        audio_table(tiny.write(rows, "a.jsonl"), "train", "base", "de")


def test_a_replaced_recording_changes_the_fingerprint():
    jobs.whisper()
    rows = rows_of(jobs.recordings(2, "a.jsonl"))
    before, again = (audio_table("a.jsonl", "val", "base", "de", val_fraction=1).fingerprint for _ in range(2))
    soundfile.write(rows[1]["audio"], np.zeros(100), 16000)
    assert before == again != audio_table("a.jsonl", "val", "base", "de", val_fraction=1).fingerprint

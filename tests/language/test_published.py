"""The manual's language recipes on published models, against the usual libraries. Run with: pytest -m hub"""

import csv
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import jiwer
import pytest
import transformers

from tests.language import jobs
from tests.language.test_generation import replies, rows_of
from tests.language.test_jobs import (
    answer_by_brute_force,
    assert_scored_as_by_seqeval,
    assert_scored_as_squad,
    tags_by_pipeline,
    transcripts_by_pipeline,
)
from tests.pretrained import tiny
from tests.running import ROOT, cli, summary
from tests.test_manual import commands_under

pytestmark = pytest.mark.hub


def run_recipe(heading, *overrides):
    train, *others = commands_under("text-and-speech.md", heading)
    print(cli(*train, "launch.nproc=2", *overrides))
    for command in others:
        cli(*command)


def test_token_classification():
    sentences = [
        {"tokens": ["Yesterday", *sentence["tokens"]], "ner_tags": ["O", *sentence["ner_tags"]]}
        for sentence in jobs.tagged(70)
    ]
    unseen = {
        "Kwame Nkrumah left Addis Ababa .": "B-PER I-PER O B-LOC I-LOC O",
        "In Rio de Janeiro , O'Neill won": "O B-LOC I-LOC I-LOC O B-PER O",
    }
    val = [{"tokens": words.split(), "ner_tags": tags.split()} for words, tags in unseen.items()] + sentences[64:]
    jobs.write_conll(sentences[:64], "train.conll"), jobs.write_conll(val, "dev.conll")
    Path("sentences.txt").write_text("\n".join(" ".join(sentence["tokens"]) for sentence in val), encoding="utf-8")
    run_recipe("Token classification", "trainer.max_steps=6")
    found = tags_by_pipeline("tagger", [sentence["tokens"] for sentence in val])
    assert_scored_as_by_seqeval(metrics := summary("runs/tags")["metrics"], found, [row["ner_tags"] for row in val])
    assert metrics["val/f1"] > 0.5 and [row["prediction"] for row in rows_of("tags.jsonl")] == found


def test_question_answering():
    filler = "The river rose in the spring, and the mill stood still for 3 weeks. "
    records = []
    for number, (person, place) in enumerate(itertools.product(jobs.PEOPLE, jobs.PLACES)):
        context = (
            f"{filler * 4 * number}Since 1987, {person} has kept a bakery in the old part of {place}. {filler * 3}"
        )
        for question, answer in ((f"Where is {person}'s bakery?", place), ("Who keeps a bakery?", person)):
            answers = {"text": [answer], "answer_start": [context.index(answer)]}
            records.append({"id": str(len(records)), "question": question, "context": context, "answers": answers})
    jobs.write_squad(records[:12], "train-v1.1.json"), jobs.write_squad(val := records[8:], "dev-v1.1.json")
    tiny.write([{key: record[key] for key in ("question", "context")} for record in val], "questions.jsonl")
    run_recipe(
        "Question answering", "model.name=distilbert/distilbert-base-cased-distilled-squad", "trainer.max_steps=1"
    )
    model = transformers.AutoModelForQuestionAnswering.from_pretrained("reader")
    answers = [
        answer_by_brute_force(model, transformers.AutoTokenizer.from_pretrained("reader"), record, 384, 128)
        for record in val
    ]
    assert_scored_as_squad(metrics := summary("runs/answers")["metrics"], answers, val)
    with open("answers.csv", encoding="utf-8-sig", newline="") as file:
        assert metrics["val/f1"] > 0.5 and [row["answer"] for row in csv.DictReader(file)] == answers


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to make the recordings")
def test_speech_recognition():
    things = ["the red lamp", "a small boat", "seven apples", "my old violin"]
    texts = [
        f"{person} has found {thing}." for person, thing in itertools.product(["Anna", "The doctor", "Olaf"], things)
    ]
    Path("clips").mkdir(), Path("new_clips").mkdir()
    for number, text in enumerate(texts):
        subprocess.run(
            ["espeak-ng", "-s", "140", "-w", f"{'clips' if number < 8 else 'new_clips'}/{number:02}.wav", text],
            check=True,
        )
    Path("clips/metadata.csv").write_text("file_name,text\n" + "".join(f"{n:02}.wav,{texts[n]}\n" for n in range(8)))
    val = [{"audio": f"new_clips/{number:02}.wav", "text": texts[number]} for number in range(8, 12)]
    run_recipe("Speech recognition", f"data.val_path={tiny.write(val, 'val.jsonl')}", "trainer.max_steps=2")
    heard, metrics = transcripts_by_pipeline("transcriber", val), summary("runs/speech")["metrics"]
    print(heard, metrics)
    stripped = [text.strip() for text in heard]
    assert metrics["val/wer"] == pytest.approx(jiwer.wer(texts[8:], stripped)) and metrics["val/wer"] < 0.7
    assert metrics["val/cer"] == pytest.approx(jiwer.cer(texts[8:], stripped))
    with open("heard.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["generated"].strip() for row in csv.DictReader(file)] == stripped


def test_validation_by_generation_and_completing_prompts():
    shutil.copytree(ROOT / "examples/chat", "examples/chat")
    val = [json.loads(line) for line in Path("examples/chat/answers.jsonl").read_text().splitlines()[:5]]
    (train,), (predict,) = (
        commands_under("language-models.md", heading) for heading in ("Validation by generation", "Completing prompts")
    )
    print(cli(*train, f"data.val_path={tiny.write(val, 'val.jsonl')}"))
    cli("export", "runs/scored", "out")
    texts, wanted = replies("out", val), [record["messages"][-1]["content"] for record in val]
    assert summary("runs/scored")["metrics"]["val/wer"] == pytest.approx(jiwer.wer(wanted, texts))
    Path("prompts.txt").write_text("\n".join(record["messages"][-2]["content"] for record in val))
    cli(*predict)
    with open("replies.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["generated"] for row in csv.DictReader(file)] == replies("out", val, max_new_tokens=64)

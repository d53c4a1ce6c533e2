"""Published models, downloaded by name. Run with: pytest -m hub"""

import itertools
import json
import re
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from harness.models import hf

from harness import Trainer
from harness.data.text import python_manual
from harness.pretrained import hub
from harness.training.trainer import components_of
from tests.data.test_text import table
from tests.engines.test_low_precision import on_4_bit_base
from tests.running import ROOT, assert_close, cli, latest, logged, on_ranks, summary
from tests.vision import shapes
from tests.vision.test_detection import by_pycocotools

pytestmark = pytest.mark.hub


def manual():
    data = python_manual("train", 60_000)
    return data.decode(data[0][0].tolist())


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_loss_is_transformers_own(name):
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(manual()[:900]).input_ids[:75]).view(3, 25)
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")(tokens, labels=tokens).loss

    def loss(engine):
        job = Trainer(lambda: hf.causal_lm(name), "causal_lm", engine=engine, trainer={"val_batch_size": 2})
        return job.validate([(row[:-1], row[1:]) for row in tokens])["val/loss"], components_of(job).model.origin

    for engine in ("fairscale", "fsdp1", "fsdp2"):
        actual, origin = on_ranks(2, loss, engine)[0]
        print(name, engine, abs(actual - expected.item()))
        assert actual == pytest.approx(expected.item(), abs=1e-4) and "sharded first" in origin


def test_a_fine_tuned_distilgpt2_improves_and_generates():
    Path("manual.txt").write_text(manual())
    job = ["train", "model=hf_causal_lm", "model.name=distilbert/distilgpt2", "task=causal_lm", "data=text"]
    job += ["data.path=manual.txt", "data.seq_len=32", "trainer.batch_size=4", "launch.nproc=2", "log.pictures=false"]
    cli(*job, "trainer.max_steps=1", "optimizer.lr=0", "hydra.run.dir=before")
    cli(*job, "trainer.max_steps=10", "optimizer.lr=1e-4", "hydra.run.dir=after")
    print(logged("before", "val/loss"), logged("after", "val/loss"))
    assert summary("after")["metrics"]["val/loss"] < summary("before")["metrics"]["val/loss"] - 0.2
    cli("export", "after", "out")
    generated = transformers.pipeline("text-generation", "out")("The assert", max_new_tokens=8, do_sample=False)
    print(generated)
    assert len(generated[0]["generated_text"].split()) > 3


def test_the_manuals_chat_command_teaches_a_format_that_both_exports_keep():
    command = re.search(
        r"```sh\n(harness train .*?)\nharness export", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL
    )[1]
    cli(*command.replace("\\\n", " ").replace("examples/", f"{ROOT}/examples/").split()[1:])
    cli("export", "runs/chat", "merged"), cli("export", "runs/chat", "adapter", "--adapter")
    for folder, question in itertools.product(
        ("merged", "adapter"), ("What is the opposite of fast?", "What is 3 plus 3?")
    ):
        chat = transformers.pipeline("text-generation", folder)
        reply = chat([{"role": "user", "content": question}], max_new_tokens=60, do_sample=False)[0]["generated_text"][
            -1
        ]
        assert list(json.loads(reply["content"])) == ["answer"]  # so it has also stopped
    size = sum(file.stat().st_size for file in latest("runs/chat").iterdir())
    assert size < 0.03 * Path(hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")).stat().st_size


def test_a_qlora_adapter_gives_the_logged_loss_in_peft_on_a_4_bit_base():
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "examples/chat/answers.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()[:8]]
    Path("val.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = ["model=hf_causal_lm", f"model.name={name}", "task=causal_lm", "data=chat", f"data.path={path}"]
    flags += ["data.val_path=val.jsonl", "lora.rank=8", "lora.quantize=nf4", "optimizer.lr=2e-3", "launch.nproc=2"]
    print(cli("train", *flags, "trainer.batch_size=8", "trainer.max_steps=6", "hydra.run.dir=run"))
    cli("export", "run", "adapter/", "--adapter")
    model, tokenizer = (
        peft.PeftModel.from_pretrained(on_4_bit_base(name), "adapter"),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    total = count = 0
    for record in records:
        prompt = tokenizer.apply_chat_template(record["messages"][:-1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(tokenizer.apply_chat_template(record["messages"])["input_ids"])
        with torch.no_grad():
            logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum").item()
        count += len(logits)
    print("in peft:", total / count, "logged:", summary("run")["metrics"]["val/loss"])
    assert total / count == pytest.approx(summary("run")["metrics"]["val/loss"], abs=1e-4)


def test_a_bert_fine_tuned_from_a_csv_beats_the_majority_class():
    """The rows come from templates, and validation uses adjectives that training never sees."""
    good = ["great", "lovely", "superb", "charming", "brilliant", "enjoyable", "wonderful", "excellent", "delightful"]
    bad = ["awful", "boring", "dreadful", "clumsy", "horrible", "tedious", "terrible", "lousy", "disappointing"]
    for name, part in (("train.csv", slice(6)), ("val.csv", slice(6, None))):
        words = [*((word, "good") for word in good[part]), *((word, "bad") for word in bad[part])]
        things = ["film", "meal", "hotel", "book", "concert", "service"]
        rows = [(f"Well, the {thing} was {word}.", label) for thing, (word, label) in itertools.product(things, words)]
        Path(name).write_text(table(rows, delimiter=";"), newline="")
    job = ["train", "model=hf_classifier", "model.name=distilbert/distilbert-base-uncased", "data=text_table"]
    job += ["data.train_path=train.csv", "data.val_path=val.csv", "trainer.batch_size=12", "trainer.max_steps=18"]
    cli(*job, "trainer.val_every=18", "optimizer.lr=5e-5", "launch.nproc=2", "engine=fairscale", "hydra.run.dir=run")
    print(summary("run")["metrics"])
    assert summary("run")["metrics"]["val/accuracy"] >= 0.85


def test_old_bert_names_and_a_timm_model():
    bert, resnet = "google-bert/bert-base-uncased", "timm/resnet18.a1_in1k"

    def states():
        norm = Trainer(lambda: hf.classifier(bert, 3)).state_dict()["bert.embeddings.LayerNorm.weight"]
        return norm, Trainer(
            lambda: timm.create_model("resnet18"), init={"weights": resnet, "mode": "meta"}
        ).state_dict()

    norm, state = on_ranks(2, states)[0]
    assert torch.equal(norm, transformers.AutoModel.from_pretrained(bert).embeddings.LayerNorm.weight)
    assert_close(state, timm.create_model(f"hf_hub:{resnet}", pretrained=True).state_dict(), 0)


def test_a_published_detr_gets_a_new_head_and_the_map_of_pycocotools():
    files = [f"data.path={shapes.write_coco()}", f"data.val_path={shapes.write_coco(split='val', count=5, first=50)}"]
    job = ["train", "task=detection", "model=hf_detector", "model.name=facebook/detr-resnet-50", "data=coco", *files]
    job += ["data.train_size=96", "optimizer.lr=1e-5", "trainer.batch_size=4", "trainer.max_steps=3", "launch.nproc=2"]
    print(cli(*job, "hydra.run.dir=run"))
    cli("predict", "checkpoint=run", "input=coco/val2017", "predictions=found.json")
    assert summary("run")["metrics"] == pytest.approx(by_pycocotools("found.json") | {"val/samples": 5}, abs=1e-9)
    cli("export", "run", "out")
    tuned, published = map(transformers.AutoModelForObjectDetection.from_pretrained, ("out", "facebook/detr-resnet-50"))
    assert list(tuned.config.id2label.values()) == list(shapes.NAMES.values())
    assert_close(tuned.model.state_dict(), published.model.state_dict(), 1e-3)

"""What a published model expects of its data and its loss, and the other kinds of published model."""

import csv
import json
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

from harness.checkpoint.format import manifest
from harness.data.augment import Pipeline
from harness.data.text import text
from harness.pretrained import published_images
from tests import reference
from tests.pretrained import tiny
from tests.running import assert_close, cli, on_ranks, refused, stored, summary

QUICK = [
    "trainer.max_steps=2",
    "trainer.batch_size=4",
    "launch.nproc=2",
    "loggers.tensorboard=null",
    "trainer.log_every=1",
]
ROUTED = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def picture(seed, size=(50, 36)):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def photos():
    for number in range(12):
        folder = Path("photos", "train" if number < 8 else "val", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.png")
    files = sorted(Path("photos/val").glob("*/*"))
    return [Image.open(file) for file in files], torch.tensor([file.parent.name == "dog" for file in files]).long()


def as_first_released(checkpoint, keys):
    """That release's manifests had none of the entries that say what followed the model."""
    content = {
        key: value for key, value in manifest.read(checkpoint).items() if key not in ("conventions", "preparation")
    }
    content.pop("given", None)
    for data in (
        section
        for name in ("config", "template")
        for section in (content[name]["data"], *content[name]["data"].values())
    ):
        for key in keys if isinstance(data, dict) else ():
            data.pop(key, None)
    for name in ("config", "template"):
        content[name]["task"].pop("aux_loss", None)
    (checkpoint / manifest.NAME).write_bytes(manifest.encode(content))


def test_each_document_starts_as_the_tokenizer_starts_it():
    documents = ["the cat sees a dog", "a fish", "the red bird likes the blue fish"]
    tiny.write([{"text": document} for document in documents])
    for marks, bos, start in (("<s> $A", None, [0]), ("<s> $A", False, []), ("$A", None, []), ("$A", True, [0])):
        coder = tiny.tokenizer("base", marks=marks)
        expected = [
            token
            for document in documents
            for token in (*start, *coder(document, add_special_tokens=False).input_ids, 1)
        ]
        inputs, _ = text("chats.jsonl", "val", len(expected) - 1, "base", val_fraction=1, bos=bos)[0]
        assert inputs.tolist() == expected[:-1]


def test_the_balancing_loss_is_the_models_own():
    model, tokens = tiny.language_model(kind="mixtral", **ROUTED).train(), torch.arange(20, 41).view(3, 7)
    output = model(tokens[:, :-1], labels=tokens[:, 1:].contiguous(), shift_labels=tokens[:, 1:].contiguous())
    output.loss.backward()
    reference.optimizer_of(model).step()

    def run():
        job = tiny.trainer("fsdp2", trainer={"batch_size": 3, "log_every": 1, "max_steps": 1})
        job.fit([(row[:-1], row[1:]) for row in tokens])
        return job.metrics, job.state_dict()

    metrics, state = on_ranks(1, run)[0]
    assert (metrics["train/loss"], metrics["train/aux_loss"]) == pytest.approx(
        (output.loss.item(), 0.5 * output.aux_loss.item())
    )
    assert_close(state, model.state_dict())


def test_a_run_of_the_first_release_goes_on_with_no_bos_and_no_balancing_loss():
    tiny.language_model(kind="mixtral", marks="<s> $A", **ROUTED)
    tiny.write([{"text": record["messages"][0]["content"]} for record in tiny.conversations(40)])
    job = ["train", "model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=text", "data.path=chats.jsonl"]
    job += [
        *QUICK,
        "data.seq_len=8",
        "data.val_fraction=0.2",
        "checkpoint.every=1",
        "checkpoint.keep=9",
        "launch.nproc=1",
    ]
    cli(
        *job,
        "data.bos=false",
        "data.split_by=position",
        "task.aux_loss=false",
        "trainer.max_steps=3",
        "hydra.run.dir=old",
    )
    for step in (1, 3):
        as_first_released(Path(f"old/checkpoints/step-{step:08d}"), ["bos", "split_by"])
    output = cli(*job, "resume=old/checkpoints/step-00000001", "hydra.run.dir=new")
    assert "keeps its own data.bos=False, data.split_by=position" in output and output.count("bos") == 1
    (
        cli(*job, "resume=auto", "trainer.max_steps=3", "hydra.run.dir=new"),
        cli("eval", "checkpoint=old", "hydra.run.dir=eval"),
    )
    assert_close(stored("new")["model"], stored("old")["model"], 0)
    assert summary("eval")["metrics"] == summary("old")["metrics"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 32}),
        ("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Bit", {"size": {"shortest_edge": 80}, "crop_size": 64}),
        ("DeiT", {}),
        ("MobileNetV2", {}),
        ("Levit", {}),
        ("EfficientNet", {"size": 64, "resample": 3}),
    ],
)
def test_images_are_prepared_as_transformers_processors_prepare_them(kind, settings):
    processor, image = getattr(transformers, f"{kind}ImageProcessor")(**settings), picture(0, (400, 300))
    actual = Pipeline(augment="none", **published_images.of_processor(processor))(image)
    assert (actual - processor(image, return_tensors="pt").pixel_values[0]).abs().mean() < 0.02


def test_images_are_prepared_as_timm_and_torchvision_prepare_them():
    image = picture(0, (400, 300))
    for name in ("vit_base_patch16_224", "resnet50.a1_in1k", "convnext_base.fb_in22k_ft_in1k_384"):
        config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
        settings = published_images.of_spec({"_target_": "timm.create_model", "model_name": name}, None)
        torch.testing.assert_close(
            Pipeline(augment="none", **settings)(image), timm.data.create_transform(**config)(image)
        )
    for name in ("resnet50", "efficientnet_b3", "inception_v3"):
        settings = published_images.of_spec(
            {"_target_": "harness.models.torchvision_zoo.build", "name": name, "weights": "DEFAULT"}, None
        )
        expected = torchvision.models.get_model_weights(name).DEFAULT.transforms()(image)
        torch.testing.assert_close(Pipeline(augment="none", **settings)(image), expected)


def test_a_timm_vit_with_lora_and_a_new_head(photos):
    images, labels = photos
    sizes = {"img_size": 32, "embed_dim": 12, "depth": 2}
    timm.models._hub.save_for_hf(
        timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes), "vit", safe_serialization=True
    )
    job = [
        "train",
        "model=timm",
        "model.name=vit",
        "data=image_folder",
        "data.root=photos",
        "+model.img_size=48",
        *QUICK,
    ]
    output = cli(*job, "lora.rank=2", "optimizer.lr=0.05", "engine=fairscale", "hydra.run.dir=run")
    assert "size 48" in output and "mean [0.5, 0.5, 0.5]" in output
    cli("export", "run", "merged"), cli("export", "run", "adapter", "--adapter")
    merged = timm.create_model("local-dir:merged", pretrained=True).eval()
    base = timm.create_model("local-dir:vit", pretrained=True, num_classes=2, img_size=48)
    inputs = torch.stack(list(map(timm.data.create_transform(**timm.data.resolve_model_data_config(merged)), images)))
    for model in (merged, peft.PeftModel.from_pretrained(base, "adapter").eval()):
        assert nn.functional.cross_entropy(model(inputs), labels).item() == pytest.approx(
            summary("run")["metrics"]["val/loss"], abs=1e-5
        )
    assert merged.pretrained_cfg["label_names"] == ["cat", "dog"]

    old = [
        "data.train_size=48",
        "data.mean=[0.485,0.456,0.406]",
        "data.std=[0.229,0.224,0.225]",
        "data.crop_fraction=1",
    ]
    cli(*job, *old, "data.interpolation=bilinear", "checkpoint.every=1", "hydra.run.dir=old")
    as_first_released(Path("old/checkpoints/step-00000001"), ["crop_fraction", "interpolation", "squash"])
    cli(*job, "checkpoint.every=1", "resume=old/checkpoints/step-00000001", "hydra.run.dir=new")
    assert_close(stored("new")["model"], stored("old")["model"], 0)


def test_a_cnn_from_transformers_whose_adapter_carries_its_statistics(photos):
    images, labels = photos
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 28}, crop_pct=0.875).save_pretrained("resnet")
    job = ["train", "model=hf_image_classifier", "model.name=resnet", "data=image_folder", "data.root=photos", *QUICK]
    cli(*job, "lora.rank=2", "optimizer.lr=0.05", "data.val_size=14", "hydra.run.dir=run")
    cli("export", "run", "merged"), cli("export", "run", "adapter", "--adapter")
    merged = transformers.AutoModelForImageClassification.from_pretrained("merged")
    base = transformers.AutoModelForImageClassification.from_pretrained(
        "resnet", num_labels=2, ignore_mismatched_sizes=True
    )
    inputs = transformers.AutoImageProcessor.from_pretrained("merged")(images, return_tensors="pt")
    assert inputs.pixel_values.shape[-1] == 14 and merged.config.id2label == {0: "cat", 1: "dog"}
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, "adapter")(**inputs).logits, merged(**inputs).logits
    )
    assert merged(**inputs, labels=labels).loss.item() == pytest.approx(summary("run")["metrics"]["val/loss"], abs=2e-3)


def test_a_sequence_to_sequence_model_from_a_table_of_pairs():
    sizes = {"vocab_size": 320, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, pad_token_id=13, decoder_start_token_id=13, eos_token_id=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    coder = tiny.tokenizer("t5", marks="$A </s>")
    rows = [[message["content"] for message in record["messages"][:2]] for record in tiny.conversations(9)]
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Source", "Target"], *rows])
    job = ["train", "model=hf_seq2seq", "model.name=t5", "data=text_pairs", "data.train_path=pairs.csv", *QUICK]
    assert "Use task=seq2seq" in refused(*job, "task=causal_lm", "launch.nproc=1")
    cli(
        *job,
        "task=seq2seq",
        "data.val_path=pairs.csv",
        "data.prefix=say: ",
        "task.max_new_tokens=4",
        "hydra.run.dir=run",
    )
    cli("export", "run", "out"), cli("predict", "checkpoint=run", "input=pairs.csv", "predictions=said.jsonl")
    model, (sources, targets) = transformers.AutoModelForSeq2SeqLM.from_pretrained("out"), zip(*rows, strict=True)
    batch = coder(
        [f"say: {source}" for source in sources], text_target=list(targets), padding=True, return_tensors="pt"
    )
    wanted = batch.pop("labels")
    loss = model(**batch, labels=wanted.masked_fill(wanted == 13, -100)).loss
    assert loss.item() == pytest.approx(summary("run")["metrics"]["val/loss"], abs=1e-5)
    said = [json.loads(line)["generated"] for line in Path("said.jsonl").read_text().splitlines()]
    assert said == coder.batch_decode(model.generate(**batch, max_new_tokens=4), skip_special_tokens=True)


def test_a_language_model_with_lora_and_a_new_head_classifies_texts():
    tiny.language_model(eos_token_id=[1, 3])
    rows = [(record["messages"][0]["content"], "xyz"[at % 3]) for at, record in enumerate(tiny.conversations(9))]
    tiny.write([{"text": text, "label": label} for text, label in rows])
    job = ["train", "model=hf_classifier", "model.name=base", "data=text_table", "data.train_path=chats.jsonl", *QUICK]
    cli(*job, "data.val_path=chats.jsonl", "lora.rank=2", "optimizer.lr=0.05", "engine=fsdp1", "hydra.run.dir=run")
    cli("export", "run", "merged"), cli("eval", "checkpoint=run", "trainer.val_batch_size=1", "hydra.run.dir=eval")
    assert "Load the base with pad_token_id=13." in cli("export", "run", "adapter", "--adapter")
    assert summary("eval")["metrics"] == pytest.approx(summary("run")["metrics"], abs=1e-5)
    batch = transformers.AutoTokenizer.from_pretrained("merged")(
        [passage for passage, _ in rows], padding=True, return_tensors="pt"
    )
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("merged")
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        "adapter", num_labels=3, pad_token_id=merged.config.pad_token_id
    )
    for model in (merged, adapted):
        loss = nn.functional.cross_entropy(model(**batch).logits, torch.arange(9) % 3)
        assert loss.item() == pytest.approx(summary("run")["metrics"]["val/loss"], abs=1e-5)
    alone = transformers.AutoTokenizer.from_pretrained("merged")(rows[0][0], return_tensors="pt")
    torch.testing.assert_close(merged(**alone).logits[0], merged(**batch).logits[0])


def test_a_published_head_for_the_same_classes_keeps_its_answers():
    tiny.tokenizer("base")
    config = transformers.BertConfig(**tiny.SIZES | {"initializer_range": 1.0}, id2label={0: "Z", 1: "X", 2: "Y"})
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained("base")
    texts = [record["messages"][0]["content"] for record in tiny.conversations(30)]
    labels = [answer["label"].lower() for answer in transformers.pipeline("text-classification", "base")(texts)]
    tiny.write([{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)])
    tiny.write([{"text": "a", "label": label} for label in "xyzz"], "train.jsonl")
    job = ["train", "model=hf_classifier", "model.name=base", "data=text_table", "data.train_path=train.jsonl", *QUICK]
    assert "put in the order" in cli(*job, "data.val_path=chats.jsonl", "optimizer.lr=0", "hydra.run.dir=run")
    assert summary("run")["metrics"]["val/accuracy"] == 1 and len(set(labels)) > 1

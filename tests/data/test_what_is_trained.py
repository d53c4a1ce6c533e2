"""No file format, template, tokenizer, padding side or default changes a reply, a target, a label or a mask."""

import csv
import json
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import TensorDataset

from harness import Refusal, Trainer
from harness.data.chat.datasets import chat
from harness.data.text import text
from harness.data.text_pairs import text_pairs
from harness.errors import BlockingNote
from harness.reporting.tables import write_csv
from harness.tasks.segmentation import Segmentation
from tests import toys
from tests.optim.recipes import refusal_of
from tests.pretrained import tiny
from tests.running import cli, on_ranks, refused, summary

ARGUMENTS = [("lamp", {"level": 3}), ("kettle", {"degrees": 95, "keep": {"minutes": 2}}), ("fan", {"level": 2.5})]
ONLY_TEXT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
PROMPTS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def with_calls(calls):
    part = "{% for c in m.tool_calls or [] %}{{ c.function.name }} " + calls + "{% endfor %}"
    return ONLY_TEXT.replace("<|im_end|>", part + "<|im_end|>") + PROMPTS


def calling(reply):
    return [{"messages": [{"role": "user", "content": "a cat"}, reply(*pair)]} for pair in ARGUMENTS]


def usual(name, arguments, **more):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | more


def chats(path, **options):
    return chat(path, "val", "tokenizer", val_fraction=1, **options)


def blocking(dataset):
    return " ".join(note for note in dataset.notes if isinstance(note, BlockingNote))


LAYOUTS = {
    "objects": usual,
    "openai": lambda name, arguments: usual(name, json.dumps(arguments)),
    "calls as text": lambda *pair: usual(*pair) | {"tool_calls": json.dumps(usual(*pair)["tool_calls"])},
    "legacy": lambda *pair: {"role": "assistant", "function_call": usual(*pair)["tool_calls"][0]["function"]},
    "langchain": lambda name, arguments: {
        "role": "assistant",
        "tool_calls": [{"function": {"name": name, "args": arguments}}],
    },
    "sharegpt list": lambda *pair: {
        "from": "function_call",
        "value": json.dumps([usual(*pair)["tool_calls"][0]["function"]]),
    },
    "sharegpt": lambda *pair: {"from": "function_call", "value": json.dumps(usual(*pair)["tool_calls"][0]["function"])},
}


@pytest.mark.parametrize("calls", ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}"])
def test_a_tool_call_trains_the_same_however_it_is_stored(calls):
    coder = tiny.tokenizer("tokenizer", with_calls(calls))
    for name, layout in LAYOUTS.items():
        pq.write_table(pa.Table.from_pylist(calling(layout)), "a.parquet")
        for dataset in map(chats, ("a.parquet", tiny.write(calling(layout)))):
            trained = [
                coder.decode(sample["labels"][sample["labels"] >= 0]) for sample in map(dataset.__getitem__, range(3))
            ]
            assert trained == [f"{tool} {json.dumps(arguments)}<|im_end|>" for tool, arguments in ARGUMENTS], name
            assert not blocking(dataset)


@pytest.mark.parametrize(
    ("template", "more", "expected"),
    [
        (ONLY_TEXT + PROMPTS, {}, "tool call, 'lamp'"),
        (with_calls(""), {}, "tool call's argument, '3'"),
        (with_calls("{{ c.function.arguments }}"), {"reasoning_content": "red fish"}, "reasoning_content"),
        (
            with_calls("{{ c.function.arguments }}").replace("m.content", "m.content[-9:]"),
            {"content": "blue bird " * 2},
            "content",
        ),
    ],
)
def test_a_template_that_drops_a_part_of_a_reply_is_noticed(template, more, expected):
    tiny.tokenizer("tokenizer", template)
    found = blocking(chats(tiny.write(calling(lambda *pair: usual(*pair, **more)))))
    assert f"line 1: the chat template leaves out a reply's {expected}" in found


def lossy_tokenizer(unknown):
    vocabulary = {token: at for at, token in enumerate(["</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz"])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token=unknown))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token=unknown)
    made.save_pretrained("tokenizer")


@pytest.mark.parametrize("unknown", ["<unk>", None])
def test_a_tokenizer_that_drops_a_character_is_noticed(unknown):
    lossy_tokenizer(unknown)
    for reply, is_lost in (("manana", False), ("mañana", True)):
        path = tiny.write([{"prompt": "¿when", "completion": f" {reply}", "source": "¿when", "target": reply}])
        for dataset in (chats(path), text_pairs(path, "val", "tokenizer", val_path=path)):
            assert ("the tokenizer drops" in blocking(dataset)) == is_lost


def test_only_a_limit_that_the_user_has_set_cuts_a_target():
    tiny.tokenizer("tokenizer")
    path = tiny.write([{"prompt": "a", "completion": " cat" * 1100, "source": "a", "target": " cat" * 1100}])
    assert "Set data.seq_len=11" in blocking(chats(path)) and not blocking(chats(path, seq_len=1024))
    assert "Set data.max_target_length=1100" in blocking(text_pairs(path, "val", "tokenizer", path))
    assert not blocking(text_pairs(path, "val", "tokenizer", path, max_target_length=128))


def test_a_new_run_stops_at_what_a_resumed_run_only_warns_of():
    tiny.language_model(chat=None)
    tiny.tokenizer("base", with_calls("{{ c.function.arguments }}"))
    Path("bare.jinja").write_text(ONLY_TEXT + PROMPTS)
    job = ["train", "model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=chat", "data.val=null"]
    job += [f"data.path={tiny.write(calling(usual))}", "trainer.batch_size=1", "engine=ddp", "hydra.run.dir=run"]
    assert "leaves out a reply's tool call" in refused(*job, "data.chat_template=bare.jinja")
    cli(*job, "trainer.max_steps=1")
    assert "warning: " in cli(*job, "trainer.max_steps=2", "resume=auto", "data.chat_template=bare.jinja")


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        (["train.txt", "test.txt"], "held out"),
        (["train/a.txt", "test/a.txt"], "held out"),
        (["ptb.train.txt", "ptb.test.txt"], "stops"),
        (["book.txt", "dev.txt"], "stops"),
        (["book.txt", "test_of_time.txt"], "trained"),
    ],
)
def test_a_test_file_is_not_trained_on(names, outcome):
    for name, letter in zip(names, "ab", strict=True):
        Path("corpus", name).parent.mkdir(exist_ok=True, parents=True)
        Path("corpus", name).write_text(letter * 500)
    for way in ("content", "position"):
        dataset = text("corpus", "train", 8, split_by=way)
        is_trained = any(ord("b") in dataset[at][0] for at in range(len(dataset)))
        assert ("stops" if blocking(dataset) else "trained" if is_trained else "held out") == outcome


def yes_or_no(is_shifted):
    tokens = torch.randint(2, (40, 6), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(6) < 5, -100)
    return TensorDataset(tokens[:, :-1], labels[:, 1:]) if is_shifted else TensorDataset(tokens, labels)


def masks_of(*labels):
    masks = torch.tensor(labels)[torch.arange(6 * 16).view(6, 4, 4) % len(labels)]
    return TensorDataset(torch.randn(6, 1, 4, 4), masks)


def test_unshifted_labels_and_masks_of_0_and_255_stop():
    def fit(model, task, data):
        return Trainer(model, task, engine="ddp", trainer={"batch_size": 2, "max_steps": 3}).fit(data)

    def run():
        assert "wants them shifted" in refusal_of(lambda: fit(toys.Lm, "causal_lm", yes_or_no(False)))
        fit(toys.Lm, "causal_lm", yes_or_no(True))
        for classes, labels in ((2, (0, 255)), (2, (255,)), (3, (0, 1, 255))):
            model = partial(torch.nn.Conv2d, 1, classes, 1)
            assert f"no pixel of class {classes - 1}" in refusal_of(
                partial(fit, model, "segmentation", masks_of(*labels))
            )
        fit(model, Segmentation(ignore_index=255), masks_of(0, 1, 255))
        return fit(model, "segmentation", masks_of(0, 1, 2, 255))["step"]

    assert on_ranks(2, run) == [3, 3]


def test_a_model_that_takes_no_mask_is_not_given_padding_on_the_left():
    batch = {"input_ids": torch.ones(2, 4).long(), "labels": torch.zeros(2, 4).long()}
    batch["attention_mask"] = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    with pytest.raises(Refusal, match="padded on the left"):
        on_ranks(1, lambda: Trainer(toys.Lm, "causal_lm").step(batch))


def test_a_classifiers_result_does_not_depend_on_its_padding():
    tiny.language_model(kind="gpt2", chat=None)
    transformers.AutoTokenizer.from_pretrained("base", padding_side="left").save_pretrained("base")
    texts = [" ".join(tiny.WORDS[at : 2 * at + 1]) for at in range(6)]
    path = tiny.write([{"text": sentence, "label": "ab"[at % 2]} for at, sentence in enumerate(texts)])
    data = ["data=text_table", f"data.train_path={path}", "data.val_path=val.jsonl", "trainer.batch_size=6"]
    Path("val.jsonl").write_text(Path(path).read_text())
    cli("train", "model=hf_classifier", "model.name=base", *data, "engine=ddp", "hydra.run.dir=run")
    cli("export", "run", "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    coder = transformers.AutoTokenizer.from_pretrained("out")
    alone = torch.cat([model(**coder(sentence, return_tensors="pt")).logits for sentence in texts])
    torch.testing.assert_close(model(**coder(texts, padding=True, return_tensors="pt")).logits, alone)
    expected = torch.nn.functional.cross_entropy(alone, torch.arange(6) % 2).item()
    assert summary("run")["metrics"]["val/loss"] == pytest.approx(expected, abs=1e-5)


def test_signed_labels_stay_as_they_are_in_a_table_and_formulas_stay_text():
    write_csv(Path("a.csv"), ["label"], [["-1"], ["+1"], ["-0.5"], ["-1+A1"]])
    assert [row[0] for row in csv.reader(Path("a.csv").read_text().splitlines())][1:] == ["-1", "+1", "-0.5", "'-1+A1"]


def test_every_part_of_a_record_is_used_or_refused():
    coder = tiny.tokenizer("tokenizer", with_calls(""))

    def seen(path):
        return coder.decode(chats(path)[0]["input_ids"])

    record = {"instruction": "a cat", "context": "a dog", "system_prompt": "a bird", "response": "a fish"}
    record["history"] = json.dumps([["red", "blue"]])
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([record, record.values()])
    assert seen("a.csv") == seen(tiny.write([record]))
    assert all(word in seen("a.csv") for word in ("cat", "dog", "bird", "fish", "red", "blue"))
    assert "a dog" in seen(tiny.write([{"prompt": "a cat", "input": "a dog", "completion": "a fish"}]))

    def replies(*messages):
        turns = [
            message
            for reply in messages
            for message in ({"role": "user", "content": "a"}, {"role": "assistant"} | reply)
        ]
        labels = chats(tiny.write([{"messages": turns}]))[0]["labels"]
        return coder.decode(labels[labels >= 0])

    left_out = [{"content": "cat", "weight": "0"}, {"content": "dog", "train": False}]
    assert replies(*left_out, {"content": None, "refusal": "fish"}) == "fish<|im_end|>"
    with pytest.raises(Refusal, match="the weight 0.1"):
        replies({"content": "cat", "weight": 0.1})
    with pytest.raises(Refusal, match="as a bad one"):
        chats(tiny.write([{"prompt": "a cat", "completion": "a dog", "label": False}]))


def test_a_template_that_drops_a_tools_result_stops():
    tiny.tokenizer("tokenizer")
    Path("own.jinja").write_text(
        "{% for m in messages if m.role != 'tool' %}{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    turns = [("user", "a cat"), ("tool", "a bird"), ("assistant", "a fish")]
    path = tiny.write([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    assert "leaves out a tool message, 'a bird'" in blocking(chats(path, chat_template="own.jinja"))


def test_a_long_target_is_found_at_the_end_of_a_large_table():
    tiny.tokenizer("tokenizer")
    path = tiny.write([{"source": "a", "target": " cat"}] * 33_000 + [{"source": "a", "target": " cat" * 200}])
    assert "Set data.max_target_length=200" in blocking(text_pairs(path, "val", "tokenizer", path))

import itertools
import json
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from harness import Refusal
from harness.data.chat import chat
from harness.data.chat.corpus import packed
from tests.pretrained import tiny
from tests.running import assert_close, on_ranks

TEMPLATES = ["smollm2", "llama3", "gemma", "phi3", "qwen2_5"]


def dataset(records, **options):
    return chat(tiny.write(records), "val", "base", **{"val_fraction": 1} | options)


def trained_text(sample):
    coder, groups = (
        transformers.AutoTokenizer.from_pretrained("base"),
        itertools.groupby(sample["labels"], lambda label: label >= 0),
    )
    return [coder.decode(list(tokens)) for is_trained, tokens in groups if is_trained]


def trls_labels(cases):
    import datasets
    import trl

    model, found = tiny.language_model("model"), []
    for name, records in cases:
        options = {"assistant_only_loss": "messages" in records[0], "max_length": 150, "use_cpu": True, "bf16": False}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig("out", report_to=[], **options),
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=tiny.tokenizer("model", name and tiny.template(name), "<s> $A"),
        )
        found.append([(row["input_ids"], row["labels"]) for row in trainer.train_dataset])
    return found


def test_tokens_and_labels_are_trls():
    """trl swaps in a copy of each template that has markers. The harness gets the published one, which has none."""
    split = [
        {"prompt": record["messages"][:-1], "completion": record["messages"][-1:]} for record in tiny.conversations()
    ]
    cases = [(name, tiny.conversations(turns=(1, 2, 3))) for name in TEMPLATES]
    cases += [("llama3", split), ("smollm2_training", tiny.conversations())]
    cases += [(None, [{"prompt": "the cat", "completion": " sees a dog"}, {"prompt": "a fi", "completion": "sh"}])]
    for (name, records), expected in zip(cases, tiny.in_child(trls_labels, cases), strict=True):
        tiny.tokenizer("base", name and tiny.template(name), "<s> $A")
        actual = [(sample["input_ids"].tolist(), sample["labels"].tolist()) for sample in dataset(records, seq_len=150)]
        assert actual == [(ids[:-1], labels[1:]) for ids, labels in expected], name


def test_all_layouts_give_the_same_sample():
    tiny.tokenizer("base", tiny.template("smollm2"))
    turns = [("system", "system", "be a cat"), ("user", "human", "a dog\n\nred"), ("assistant", "gpt", "blue")]
    messages = [{"role": role, "content": text} for role, _, text in turns]
    records = [
        {"messages": messages},
        {"Messages": json.dumps(messages), "id": 3},
        {"messages": [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]},
        {"conversations": [{"from": role, "value": text} for _, role, text in turns]},
        {"prompt": messages[:2], "completion": messages[2:]},
        {"system": "be a cat", "prompt": "a dog\n\nred", "completion": "blue"},
        {"system": "be a cat", "instruction": "a dog", "input": "red", "output": "blue"},
    ]
    Path("list.json").write_text(json.dumps(records, indent=2), encoding="utf-16")
    Path("table.csv").write_text('System;Prompt;Completion\r\nbe a cat;"a dog\n\nred";blue\r\n', encoding="utf-8-sig")
    samples = [
        *dataset(records),
        *(sample for name in ("list.json", "table.csv") for sample in chat(name, "val", "base", val_fraction=1)),
    ]
    assert len(samples) == 15 and trained_text(samples[0]) == ["blue<|im_end|>\n"]
    for sample in samples:
        assert_close(sample, samples[0], 0)


def test_no_part_of_a_prompt_is_lost():
    def samples(*records):
        return list(dataset(records))

    tiny.tokenizer("base", tiny.template("smollm2"))
    whole = samples({"prompt": "a red dog\n\nred", "completion": "blue"})
    torch.testing.assert_close(samples({"instruction": "a red dog", "input": "red", "output": "blue"}), whole)
    torch.testing.assert_close(samples({"prompt": "a red dog", "input": "red", "completion": "blue"}), whole)
    torch.testing.assert_close(samples({"prompt": "a red dog\n\nred", "input": "red", "completion": "blue"}), whole)
    pair = {"chosen": "blue", "rejected": "red"}
    turns = [("user", "a cat"), ("assistant", "a fish"), ("user", "a dog")]
    in_messages = samples({"prompt": [{"role": role, "content": text} for role, text in turns]} | pair)
    torch.testing.assert_close(samples({"instruction": "a dog", "history": [["a cat", "a fish"]]} | pair), in_messages)


def test_a_stop_token_outside_the_markers_is_trained_and_a_weight_of_zero_is_not():
    inner = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    inner += "{% else %}{{ m.content }}{% endif %}"
    tiny.tokenizer("base", "{% for m in messages %}<|im_start|>" + inner + "<|im_end|>{% endfor %}")
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)]
    both, last = dataset(
        [
            {"messages": messages},
            {"messages": [message | {"weight": message["content"] != "b"} for message in messages]},
        ]
    )
    assert trained_text(both) == ["b<|im_end|>", "d<|im_end|>"] and trained_text(last) == ["d<|im_end|>"]


def test_a_header_that_the_template_always_adds_at_the_end_is_not_trained():
    tiny.tokenizer("base", tiny.template("llama3_1_v2"))
    data = dataset([{"prompt": "a", "completion": "the dog"}])
    assert trained_text(data[0])[0].strip() == "the dog<|eot_id|>"
    assert data.preparation["stop_tokens"] == [tiny.SPECIAL.index("<|eot_id|>")]


@pytest.mark.parametrize("name", ["smolvlm", "smolvlm_training"])
def test_a_template_that_wants_content_in_parts_gets_it(name):
    coder = tiny.tokenizer("base", tiny.template(name))
    coder.add_special_tokens({"additional_special_tokens": ["<end_of_utterance>"]}), coder.save_pretrained("base")
    assert trained_text(dataset([{"prompt": "a", "completion": "the dog"}])[0]) == [" the dog<end_of_utterance>\n"]


def test_a_template_that_rewrites_earlier_turns_is_refused_or_split():
    coder, records = tiny.tokenizer("base", tiny.template("qwen3")), tiny.conversations(1, turns=(2,))
    with pytest.raises(Refusal, match=r"line 1: .*cannot be masked safely.*split_turns"):
        dataset(records)
    messages = records[0]["messages"]
    for sample, at in zip(dataset(records, split_turns=True), (1, 3), strict=True):
        prompt = coder.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        assert sample["input_ids"][: len(prompt)].tolist() == prompt and (sample["labels"] < 0).sum() == len(prompt) - 1
        assert trained_text(sample)[0].endswith(messages[at]["content"] + "<|im_end|>\n")


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", None, "could not learn to stop"),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}</s>{% endfor %}", None, "cannot be masked"),
        ("{% for m in messages %}{{ m.role }}</s>{% endfor %}", None, "leaves out a reply"),
        (None, None, "no chat template"),
        ("gemma", {"messages": [{"role": r, "content": "a"} for r in ("system", "user", "assistant")]}, "System role"),
        ("gemma", {"messages": [{"role": "cat", "content": "a"}]}, "line 1: .* role 'cat'"),
        ("gemma", {"text": "a"}, "line 1: no conversation, only the keys text"),
    ],
)
def test_refusals(template, record, cause):
    tiny.tokenizer("base", tiny.template(template) if template == "gemma" else template)
    with pytest.raises(Refusal, match=cause):
        dataset([record or tiny.conversations(1)[0]])


def test_the_notes_count_what_is_cut_and_left_out_and_show_an_example():
    tiny.tokenizer("base", tiny.template("gemma"))
    texts = [("a", "cat"), ("a", "dog " * 40), ("dog " * 40, "a"), ("a", " "), ("", "a")]
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in texts]
    data = chat(tiny.write(records), "train", "base", seq_len=30, val_path=tiny.write(records[:1], "val.jsonl"))
    assert len(data) == 2 and all(
        phrase in data.notes[0]
        for phrase in (
            "5 conversations",
            "1 are cut",
            "1 are left out, as their first",
            "2 are left out, as their prompt",
        )
    )
    assert data.notes[1].endswith("<start_of_turn>model\\n⟦cat<end_of_turn>\\n⟧")


def test_what_is_held_out_stays_so_when_the_data_grows():
    tiny.tokenizer("base", tiny.template("gemma"))
    small, large = (
        {tuple(sample["input_ids"].tolist()) for sample in dataset(tiny.conversations(60)[:count], val_fraction=0.3)}
        for count in (30, 60)
    )
    train = {tuple(sample["input_ids"].tolist()) for sample in chat("chats.jsonl", "train", "base", val_fraction=0.3)}
    assert small < large and not large & train and len(large | train) == 60


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_uses_each_once_and_leaves_no_two_rows_that_would_fit_in_one(lengths):
    rows = packed(dict(enumerate(lengths)), 20)
    used = sorted(sum(lengths[index] for index in row) for row in rows)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths))) and max(used, default=0) <= 20
    assert len(used) < 2 or used[0] + used[1] > 20


def one_step(engine, pack, model="causal_lm", name="base", **settings):
    data = chat("chats.jsonl", "train", "base", seq_len=400, val_path="val.jsonl", pack=pack)
    job = tiny.trainer(engine, model, name=name, trainer={"batch_size": len(data), "micro_batch_size": 2}, **settings)
    stats = job.step(next(job.batches(data)))
    return len(data), stats.loss, job.state_dict()


def loaded_by_the_user():
    return transformers.AutoModelForCausalLM.from_pretrained("base")  # with its cache on


def test_packed_rows_give_the_loss_and_the_update_of_each_conversation_by_itself():
    model = tiny.language_model()
    tiny.write(tiny.conversations(1), "val.jsonl")
    samples = list(dataset(tiny.conversations()))
    losses = [
        torch.nn.functional.cross_entropy(model(sample["input_ids"][None]).logits[0], sample["labels"], reduction="sum")
        for sample in samples
    ]
    optimizer, loss = (
        tiny.reference.optimizer_of(model),
        sum(losses) / sum((sample["labels"] >= 0).sum() for sample in samples),
    )
    loss.backward()
    optimizer.step()

    def run():
        return [one_step("fsdp2", False), one_step("fairscale-flat", True), one_step("fsdp2", True, loaded_by_the_user)]

    results = on_ranks(2, run)[0]
    assert [rows < 7 for rows, _, _ in results] == [False, True, True]
    for _, actual, state in results:
        assert actual == pytest.approx(loss.item(), abs=1e-5)
        assert_close(state, model.state_dict())


def test_a_model_whose_packed_conversations_see_each_other_is_refused():
    for kind in ("bloom", "mamba", "llama"):
        tiny.language_model("base" if kind == "llama" else kind, kind)
    tiny.write(tiny.conversations()), tiny.write(tiny.conversations(1), "val.jsonl")

    def run():
        for kind, precision in (("bloom", "fp32"), ("mamba", "bf16")):
            with pytest.raises(Refusal, match="data.pack=false"):
                one_step("fsdp2", True, name=kind, precision=precision)
        own = {
            "_target_": "harness.models.gpt.GPT",
            "vocab_size": 320,
            "seq_len": 400,
            "layers": 1,
            "width": 8,
            "heads": 1,
        }
        with pytest.raises(Refusal, match="takes position_ids"):
            one_step("fsdp2", True, own)
        return one_step("fsdp2", False, own)[1], one_step("fsdp2", True, precision="bf16")[1]

    assert all(5 < loss < 7 for loss in on_ranks(1, run)[0])

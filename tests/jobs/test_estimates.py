"""`harness plan`, MFU and the tokens a second come from the real batches, whatever the data's order."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from harness.data.loading import sizes, splits
from harness.data.text_pairs import text_pairs
from harness.data.text_table import text_table
from tests.pretrained import tiny
from tests.running import cli

CHAT = ["model=hf_causal_lm", "model.name=base", "task=causal_lm", "data=chat", "data.path=chats.jsonl"]
CHAT += ["data.val_path=val.jsonl", "data.val=null", "+model.attn_implementation=eager", "task.label_smoothing=0"]


def write_chats(lengths):
    tiny.write([{"prompt": "a", "completion": "b"}], "val.jsonl")
    tiny.write([{"prompt": " dog" * length, "completion": " cat"} for length in lengths])


def test_the_plan_is_for_the_longest_batch_in_any_order():
    tiny.language_model(chat=None)
    peaks = []
    for lengths in ([1, 50, 3000], [3000, 50, 1], [3000] * 3):
        write_chats(lengths)
        output = cli("plan", *CHAT, "data.seq_len=4000", "trainer.batch_size=16")
        peaks.append(re.search(r"^peak +(\S+)", output, re.MULTILINE)[1])
    assert len(set(peaks)) == 1


def test_the_largest_sample_of_any_data_is_found():
    tiny.tokenizer("base")
    lengths = [3, 1, 2] * 100
    lengths[211] = 90
    path = tiny.write(
        [
            {"text": " cat" * length, "label": length % 2, "source": " a" * 2, "target": " cat" * length}
            for length in lengths
        ]
    )
    own = [(torch.zeros(length), 0) for length in lengths]
    for dataset in (own, text_table(path, "val", "base", path), text_pairs(path, "val", "base", path)):
        split = splits.as_split("train", dataset, None, None, None)
        assert sizes.count_elements(split.collate(sizes.by_size(split)[-1:])) == sizes.count_elements(
            split.collate([dataset[211]])
        )


def test_one_long_text_among_many_of_equal_length_is_found():
    dataset = [(torch.zeros(500 if at == 777 else 8).long(), 0) for at in range(1000)]
    assert len(sizes.by_size(splits.as_split("train", dataset, None, None, None))[-1][0]) == 500


def test_mfu_and_tokens_are_those_of_each_steps_batch():
    model, lengths = tiny.language_model(chat=None), [2, 200, 30, 90]
    write_chats(lengths)
    limits = ["trainer.batch_size=1", "trainer.shuffle=false", "trainer.log_every=1", "log.peak_tflops=1"]
    cli("train", *CHAT, *limits, "+task.chunked_loss=false", "engine=ddp", "hydra.run.dir=run")
    rows = [row for row in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()) if "perf/mfu" in row]
    model.set_attn_implementation("eager")
    for length, row in zip(lengths, rows, strict=True):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, length + 1).long()).logits.sum().backward()
        assert row["perf/mfu"] * 1e12 * row["perf/step_time_s"] == pytest.approx(counter.get_total_flops(), rel=0.01)
        assert row["perf/tokens_per_s"] * row["perf/step_time_s"] == pytest.approx(length + 1)


def test_the_plan_advises_only_what_is_off_and_names_idle_ranks():
    job = ["+experiment=gpt_bytes", "trainer.batch_size=128", "plan.world_size=512", "plan.memory_gib=0.001"]
    output = cli("plan", *job, "engine.activation_checkpointing=true")
    assert "leaves 384 of the 512 ranks idle" in output and "order: more ranks, engine.cpu_offload=true." in output

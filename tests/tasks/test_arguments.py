"""The built-in tasks and callbacks refuse a bad argument by its key, before a run starts."""

import inspect
import re

import numpy as np
import pytest

from harness import Refusal
from harness.config.targets import locate
from harness.tasks.classification import Classification
from tests.running import ROOT

CONFIGS = [*(ROOT / "conf/task").glob("*.yaml"), *(ROOT / "conf/callbacks").glob("*.yaml")]
TARGETS = {target for path in CONFIGS for target in re.findall(r"_target_: (\S+)", path.read_text())}
CLASSES = {target.rpartition(".")[2]: locate(target, "target") for target in sorted(TARGETS)}
REQUIRED = {"Distillation": {"teacher": "ema"}, "StopAt": {"metric": "val/loss"}}
NUMBERS_AND_SWITCHES = [
    (name, argument.name)
    for name, kind in CLASSES.items()
    for argument in inspect.signature(kind).parameters.values()
    if re.search(r"\b(int|float|bool)\b", str(argument.annotation))
]


@pytest.mark.parametrize(("name", "argument"), NUMBERS_AND_SWITCHES)
def test_text_is_neither_a_number_nor_a_switch(name, argument):
    with pytest.raises(Refusal, match=argument):
        CLASSES[name](**REQUIRED.get(name, {}), **{argument: "no"})


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("Diffusion", "sampling_steps", 0),
        ("SampleGrid", "count", None),
        ("Segmentation", "ignore_index", 1.5),
        ("Seq2Seq", "max_new_tokens", -1),
        ("MultiLabel", "pos_weight", [1, -1]),
        ("DPO", "label_smoothing", 0.5),
    ],
)
def test_a_value_out_of_range_is_refused(name, argument, value):
    with pytest.raises(Refusal, match=argument):
        CLASSES[name](**{argument: value})


def test_numpys_numbers_are_numbers():
    assert Classification(label_smoothing=np.float32(0.25)).label_smoothing == 0.25

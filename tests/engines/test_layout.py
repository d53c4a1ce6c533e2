"""The choice of units, and the division of a flat parameter among the ranks."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import Refusal
from harness.engines.layout import Layout, ParamInfo
from harness.engines.shards import slices_of_flat
from tests import toys


@pytest.mark.parametrize(
    ("name", "units"),
    [("resnet18", "8 x BasicBlock"), ("vit_b_32", "12 x EncoderBlock"), ("convnext_tiny", "18 x CNBlock")],
)
def test_repeated_blocks_are_found(name, units):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    assert units in Layout(model, None).description


def test_layers_are_units_where_there_are_no_blocks():
    assert Layout(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), None).description == "2 x Linear + root"


def test_units_that_share_a_parameter_fall_to_the_root():
    model = toys.Lm()
    model.blocks.append(toys.Block(7))
    model.blocks[1].up.weight = model.blocks[0].up.weight
    layout = Layout(model, None)
    assert [unit.path for unit in layout.units] == ["blocks.2"] and "blocks.0, blocks.1" in layout.notes[0]


def test_an_unknown_class_is_refused_with_the_nearest():
    with pytest.raises(Refusal, match="Did you mean Block"):
        Layout(toys.Lm(), ["Blok"])


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 5), st.booleans())
def test_the_pieces_of_all_ranks_rebuild_each_parameter(sizes, ranks, pads):
    entries = [ParamInfo(index, torch.Size([size]), True) for index, size in enumerate(sizes)]
    flat = [(index, element) for index, size in enumerate(sizes) for element in range(size + pads * (-size % 8))]
    count, seen = -(-len(flat) // ranks), []
    for rank in range(ranks):
        for piece in slices_of_flat(entries, rank * count, count, pads):
            own = flat[rank * count :][piece.offset : piece.offset + piece.length]
            assert own == [(piece.param.index, piece.start + step) for step in range(piece.length)]
            seen += own
    assert seen == [(index, element) for index, element in flat if element < sizes[index]]

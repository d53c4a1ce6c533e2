"""The index and DCP's metadata describe the same checkpoint, and torch's own tools read it."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from harness.checkpoint import saver
from harness.checkpoint.format import dcp_metadata, index
from harness.checkpoint.format.dcp import DcpFolder, SaveItem, copy_to_host, write_chunks
from harness.engines.boxes import Box
from tests import reference, toys
from tests.engines.test_boxes import partitions
from tests.running import assert_close, latest, stored, train
from tests.training.test_validation import CNN


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=4), st.integers(1, 4), st.data())
def test_any_regions_of_any_shapes_come_back_through_both_readers(shapes, ranks, data):
    tensors = {f"model.é{n}": torch.arange(torch.Size(shape).numel()).view(shape) + n for n, shape in enumerate(shapes)}
    items = [[] for _ in range(ranks)]
    for key, tensor in tensors.items():
        regions = data.draw(partitions(tensor.shape, ranks))
        for rank in range(ranks if tensor.numel() else 1):
            items[rank].append(SaveItem(key, regions[rank], regions[rank].take(tensor)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        written = [write_chunks(folder, rank, copy_to_host(own)) for rank, own in enumerate(items)]
        saver.write_metadata(folder, written, {"aliases": {"tied": "é0"}})
        tensors["model.tied"] = tensors["model.é0"]
        for _ in ("with the index", "from .metadata alone"):
            assert_close({key: DcpFolder(folder).tensor(key) for key in tensors}, tensors, 0)
            (folder / index.CHUNKS).unlink(missing_ok=True)
        loaded = {key: torch.empty_like(tensor) for key, tensor in tensors.items()}
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(loaded, checkpoint_id=folder)
        assert_close(loaded, tensors, 0)


def test_numbers_past_32_bits():
    collector, big = index.RowCollector(0), 2**33
    for start in (0, big):
        collector.add("a.b", torch.Size([2 * big]), torch.uint8, Box((start,), (big,)), start + 5, big + 7)
    table = index.ChunkTable.merge([index.WrittenFile("file", 0, "", collector.rows(), collector.tensors, {})], {})
    metadata = pickle.loads(b"".join(dcp_metadata.encode(table)))
    place = metadata.storage_data[dcp.metadata.MetadataIndex("a.b", [big])]
    assert (place.relative_path, place.offset, place.length) == ("file", big + 5, big + 7)
    assert np.array_equal(
        [[*chunk.offsets, *chunk.sizes] for chunk in metadata.state_dict_metadata["a.b"].chunks], [[0, big], [big, big]]
    )


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("grouped", [False, True])
def test_dcp_load_takes_torchs_usual_optimizer_dict(grouped):
    train("run", *CNN, "engine=fairscale")
    model = toys.Cnn()
    groups = [{"params": [param for param in model.parameters() if (param.dim() > 1) == big]} for big in (True, False)]
    optimizer = torch.optim.AdamW(groups if grouped else model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=latest("run"))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    named = {
        f"state.{name}.{key}": value
        for name, p in model.named_parameters()
        for key, value in optimizer.state[p].items()
    }
    assert_close(named, stored("run")["optimizer"], 0)
    assert_close(model.state_dict(), stored("run")["model"], 0)
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.01, 0.1), (0.01, 0)][
        : 1 + grouped
    ]
    reference.mean_loss(model, list(toys.Images())).backward()
    optimizer.step()

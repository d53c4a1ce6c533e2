"""Running a model on fake tensors, which have shapes but no memory, to count what a step costs."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import flop_counter

from harness import seeding
from harness.compat.torch_names import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    FakeTensorMode,
    buffer_slots,
    tree_map_only,
)
from harness.config.schema import Config
from harness.data.loading.source import DataSource
from harness.distributed import global_batch
from harness.engines.base import Engine
from harness.engines.layout import list_parameters
from harness.init import task_modules
from harness.init.construction import Factory, build_deferred, build_whole
from harness.init.deferred import CannotDefer
from harness.tasks.task import TaskAdapter

# Dense bf16 and fp16 peaks from NVIDIA's data sheets. The first whose words are in the device's name counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989, "A100": 312}


def peak_tflops(device_name: str) -> float | None:
    """A whole card's peak. None for one that is not known, and for a MIG slice, which has only a part of it."""
    words = set(re.split(r"[\s-]+", device_name))
    found = (tflops for name, tflops in _PEAK_TFLOPS.items() if set(name.split()) <= words)
    return None if "MIG" in words else next(found, None)


def skeleton(factory: Factory, seed: int) -> nn.Module:
    """The model, with no memory for its parameters if its constructor allows that."""
    try:
        model = build_deferred(factory, seed).model
    except (CannotDefer, RuntimeError, TypeError, ValueError):
        model = build_whole(factory, seed)
    if all(it.is_meta for it in model.parameters()):
        return model
    return copy.deepcopy(model, _stand_ins(model))  # the factory may have returned modules that the run trains


def _stand_ins(module: nn.Module) -> dict[int, Any]:
    """For `deepcopy`: its parameters, with no values."""
    return {
        id(it): nn.Parameter(torch.empty(it.shape, dtype=it.dtype, device="meta"), it.requires_grad)
        for it in module.parameters()
    }


def make_fake(model: nn.Module, batch: Any, dtype: torch.dtype) -> tuple[FakeTensorMode, Any]:
    """Turn the model's tensors into fake CPU ones. Returns the mode to run it in, and the batch to run it on."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():
        buffer_slots(module).update(
            {name: mode.from_tensor(it.cpu()) for name, it in buffer_slots(module).items() if it is not None}
        )
    with mode:
        for param in list_parameters(model):
            param.replace(torch.empty(param.shape, dtype=dtype))
    return mode, tree_map_only(Tensor, mode.from_tensor, batch)


def flops_of_sample(model: nn.Module, task: TaskAdapter, batch_of_two: Any) -> float:
    """Forward and backward, in matrix products, convolutions and attention. Recomputation does not count."""
    mode, batch = make_fake(task_modules.join(model.train(), task.inner, []), batch_of_two, torch.float32)

    def attention(backward: bool) -> Callable[..., int]:
        def count(*shapes: Any, **_: Any) -> int:
            query, key = shapes[backward : backward + 2]
            return (8 if backward else 4) * torch.Size(query).numel() * key[-2]

        return count

    on_cpu = {
        CPU_ATTENTION: attention(backward=False),
        CPU_ATTENTION_BACKWARD: attention(backward=True),
    }
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpu)
    with global_batch.running(global_batch.Share(alone=1)), mode, counter:
        task.loss(model, batch).backward()
    return counter.get_total_flops() / 2


def ideal_seconds(
    factory: Factory, task: TaskAdapter, data: DataSource, config: Config, engine: Engine
) -> float | None:
    """The seconds that one sample would take at the device's peak, which is what MFU needs. None if not known."""
    peak, device = config.log.peak_tflops, engine.world.device
    if peak is None and device.type == "cuda" and config.precision.name != "fp32":
        peak = peak_tflops(torch.cuda.get_device_name())
    if peak is None:
        return None
    try:
        with seeding.preserved(device):
            batch = data.split.collate([data.example()] * 2)
            return flops_of_sample(skeleton(factory, config.seed), _scratch_copy(task, engine.tree), batch) / (
                peak * 1e12
            )
    except Exception as error:  # a forward that reads values cannot run on fake tensors, and trains all the same
        print(f"MFU is not reported, as the model's operations could not be counted: {error}")
        return None


def _scratch_copy(task: TaskAdapter, tree: nn.Module) -> TaskAdapter:
    """A running value in the task itself would be left holding fake tensors. The engine's parameters need no values."""
    twin = copy.deepcopy(task, task.shared_parts() | _stand_ins(tree))
    twin.move_metrics(torch.device("cpu"))
    return twin

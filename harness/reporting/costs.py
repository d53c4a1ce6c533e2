"""Running a model on fake tensors, which have shapes but no memory, to count what a step costs."""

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
from harness.config import targets
from harness.config.schema import Config
from harness.data.loading.batches import Collate
from harness.engines.layout import list_parameters
from harness.init.construction import build_deferred, build_whole
from harness.init.deferred import CannotDefer
from harness.tasks.task import Task

# Dense bf16 and fp16 peaks from NVIDIA's data sheets. The first name that the device's name contains counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def skeleton(config: Config) -> nn.Module:
    def factory() -> nn.Module:
        return targets.build_model(config.model)

    try:
        return build_deferred(factory, config.seed).model
    except (CannotDefer, RuntimeError, TypeError, ValueError):
        return build_whole(factory, config.seed)


def make_fake(model: nn.Module, batch: Any, dtype: torch.dtype) -> tuple[FakeTensorMode, Any]:
    """Turn the model's tensors into fake CPU ones. Returns the mode to run it in, and the batch to run it on."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():
        buffer_slots(module).update(
            {name: mode.from_tensor(it) for name, it in buffer_slots(module).items() if it is not None}
        )
    with mode:
        for param in list_parameters(model):
            param.replace(torch.empty(param.shape, dtype=dtype), param.trainable)
    return mode, tree_map_only(Tensor, mode.from_tensor, batch)


def flops_of_sample(config: Config, task: Task, batch_of_two: Any) -> float:
    """Forward and backward, in matrix products, convolutions and attention. Recomputation does not count."""
    model = skeleton(config).train()
    mode, batch = make_fake(model, batch_of_two, torch.float32)

    def attention(backward: bool) -> Callable[..., int]:
        def count(*shapes: Any, **_: Any) -> int:
            query, key = shapes[backward : backward + 2]
            return (8 if backward else 4) * torch.Size(query).numel() * key[-2]

        return count

    on_cpu = {
        CPU_ATTENTION: attention(backward=False),
        CPU_ATTENTION_BACKWARD: attention(backward=True),
    }
    with mode, flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        task.loss(model, batch).backward()
    return counter.get_total_flops() / 2


def ideal_seconds(config: Config, task: Task, collate: Collate, example: Any, device: torch.device) -> float | None:
    """The seconds that one sample would take at the device's peak, which is what MFU needs. None if not known."""
    peak = config.log.peak_tflops
    if peak is None and device.type == "cuda" and config.precision.name != "fp32":
        peak = next((tflops for name, tflops in _PEAK_TFLOPS.items() if name in torch.cuda.get_device_name()), None)
    if peak is None:
        return None
    try:
        with seeding.preserved(device):
            return flops_of_sample(config, task, collate([example] * 2)) / (peak * 1e12)
    except Exception as error:  # a forward that reads values cannot run on fake tensors, and trains all the same
        print(f"MFU is not reported, as the model's operations could not be counted: {error}")
        return None

"""Runs a model on fake tensors, which have shapes but no memory, to count the arithmetic of a step.

The count gives the model FLOPs utilisation (MFU) that a run reports. `memory_estimate` also uses `skeleton` and
`make_fake`.
"""

import copy
import re
from typing import Any

import numpy as np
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
from harness.data.loading import sizes
from harness.data.loading.source import DataSource
from harness.distributed import global_batch
from harness.engines import python_state
from harness.engines.base import Engine
from harness.engines.layout import Layout, list_parameters
from harness.init import task_modules
from harness.init.construction import Factory, build_deferred, build_whole
from harness.init.deferred import CannotDefer
from harness.optim import phases
from harness.tasks.task import TaskAdapter

# These are the dense bf16 and fp16 peaks from NVIDIA's data sheets. The first entry whose words are all in the device's
# name is used.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989, "A100": 312}


def peak_tflops(device_name: str) -> float | None:
    """Return the half-precision peak of the GPU `device_name`, or None for an unknown GPU and for a MIG slice."""
    words = set(re.split(r"[\s-]+", device_name))
    found = (tflops for name, tflops in _PEAK_TFLOPS.items() if set(name.split()) <= words)
    return None if "MIG" in words else next(found, None)


def device_peak_tflops(given: float | None, precision: str, device: torch.device) -> float | None:
    """Return the peak against which MFU is measured, or None if there is none and MFU cannot be reported.

    If the user has `given` a peak, that peak is used. Otherwise the peak of `device` is looked up, provided that the
    device is a GPU and `precision` is not fp32.
    """
    if given is None and device.type == "cuda" and precision != "fp32":
        return peak_tflops(torch.cuda.get_device_name())
    return given


def skeleton(factory: Factory, seed: int) -> nn.Module:
    """Return the model that `factory` builds under `seed`, with its parameters on the meta device.

    If the constructor needs real tensors, the whole model is built first, and takes its full memory for a moment.
    """
    try:
        model = build_deferred(factory, seed).model
    except (CannotDefer, RuntimeError, TypeError, ValueError):
        model = build_whole(factory, seed)
    if all(parameter.is_meta for parameter in model.parameters()):
        return model
    # The factory may return the very modules that the run trains, so a copy goes to the meta device in their place.
    return copy.deepcopy(model, _meta_memo(model))


def make_fake(model: nn.Module, batch: Any) -> tuple[FakeTensorMode, Any]:
    """Replace the parameters and buffers of `model` with fake CPU tensors. The parameters become fp32.

    Returns:
        The mode in which to run the model, and a fake copy of `batch`.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():
        slots = buffer_slots(module)
        slots.update({name: mode.from_tensor(buffer.cpu()) for name, buffer in slots.items() if buffer is not None})
    with mode:
        for param in list_parameters(model):
            param.replace(torch.empty(param.shape, dtype=torch.float32))
    return mode, tree_map_only(Tensor, mode.from_tensor, batch)


def ideal_seconds(
    factory: Factory, task: TaskAdapter, data: DataSource, engine: Engine, peak: float
) -> list[float] | None:
    """Estimate how long one sample's forward and backward would take if the device ran at its peak.

    Counting every real batch would take too long, so samples of up to three sizes are counted, and a polynomial is
    fitted to the results. The recomputation of activation checkpointing is not counted.

    Args:
        factory: Builds the model.
        task: Computes the loss.
        data: The training data.
        engine: Holds the run's own modules, which are left untouched.
        peak: The device's peak in TFLOPS.

    Returns:
        The coefficients of a polynomial that maps a sample's number of elements to seconds, with the constant term
        first. Attention causes a quadratic term. The result is None if the model cannot run on fake tensors.
    """
    elements, seconds = [], []
    try:
        with seeding.preserved(engine.world.device), python_state.remember_caches():
            for sample in data.samples_by_size(thoroughly=False):
                batch = data.split.collate([sample] * 2)  # BatchNorm cannot train on one sample.
                model = skeleton(factory, data.seed)
                # The loss may update state in the task. Without a copy, that state would be left holding fake tensors.
                task_copy = copy.deepcopy(task, task.frozen_params_memo() | _meta_memo(engine.tree))
                task_copy.move_metrics(torch.device("cpu"))
                elements.append(sizes.count_elements(batch) / 2)
                seconds.append(_count_flops(model, task_copy, batch) / 2 / (peak * 1e12))
    except Exception as error:  # A forward that reads values fails on fake tensors, but the model can still train.
        print(f"MFU is not reported, as the model's operations could not be counted: {error}")
        return None
    powers = [[1], [1, 2], [0, 1, 2]][len(elements) - 1] if all(elements) else [0]
    return np.polynomial.polynomial.polyfit(elements, seconds, powers).tolist()


def _count_flops(model: nn.Module, task: TaskAdapter, batch: Any) -> int:
    """Count the FLOPs of matrix products, convolutions and attention in one forward and one backward."""
    tree = task_modules.build_module_tree(model.train(), task.inner, [])
    mode, batch = make_fake(tree, batch)
    # torch's FLOP counter has no formulas for the CPU attention kernels, so they are given here. The counter calls a
    # formula with the shapes of the kernel's arguments, so `query` and `key` are shapes and not tensors.
    formulas = {
        CPU_ATTENTION: lambda query, key, *_, **__: 4 * torch.Size(query).numel() * key[-2],
        CPU_ATTENTION_BACKWARD: lambda _grad, query, key, *_, **__: 8 * torch.Size(query).numel() * key[-2],
    }
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)
    with global_batch.micro_batch_context(global_batch.MicroBatchContext(simulated_ranks=1)), mode, counter:
        for phase in phases.resolve(task.phases, Layout(tree, [])):
            with phases.freezing(phase.others):
                task.in_phase(phase.name).loss(model, batch).backward()
    return counter.get_total_flops()


def _meta_memo(module: nn.Module) -> dict[int, Any]:
    """Return a memo with which `deepcopy` replaces the module's parameters by meta tensors, and copies no values."""
    return {
        id(param): nn.Parameter(torch.empty(param.shape, dtype=param.dtype, device="meta"), param.requires_grad)
        for param in module.parameters()
    }

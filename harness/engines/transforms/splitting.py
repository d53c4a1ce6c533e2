"""Applies tensor, context and expert parallelism and quantisation to the layers of a model and of its teachers.

A *teacher* is a frozen model that the loss uses, as in distillation.
"""

from torch import nn

from harness.config.schema import EngineConfig
from harness.engines.layout import Layout
from harness.engines.transforms import quantization
from harness.engines.tree import model_of
from harness.parallel.groups import Groups
from harness.parallel.model import ParallelModel


def split_layers(
    layout: Layout, config: EngineConfig, groups: Groups, quantizes: bool, draws: bool = True
) -> list[ParallelModel]:
    """Make the layers compute with slices of their weights, or with 4-bit weights, as the config asks.

    The weights themselves stay unchanged. `layout` records the slice or the packed form of each parameter, and the
    engine makes them later.

    A teacher is divided too if it has the model's own class and shapes, as a moving average or DPO's reference has. Any
    other teacher runs whole on each rank.

    Args:
        layout: The parameters of the model and the task.
        config: The `engine` section.
        groups: This rank's process groups for tensor, context and expert parallelism.
        quantizes: Whether LoRA's base is kept in 4 bits.
        draws: Whether dropout draws real random numbers. It is false when the model runs on fake tensors.

    Returns:
        The divided models, with the one that trains first. The list is empty if `config` asks for no such parallelism.
    """
    if quantizes:
        quantization.quantize_base(layout)
    if config.tp_size == config.cp_size == config.ep_size == 1:
        return []
    model = model_of(layout.root.module)
    twins = [teacher.module for teacher in layout.teachers if _signature(teacher.module) == _signature(model)]
    models = [ParallelModel(module, config, groups, draws) for module in (model, *twins)]
    cuts = {parameter: cut for parallel in models for parameter, cut in parallel.cuts.items()}
    for param in layout.params:
        param.cut = cuts.get(param.tensor)  # type: ignore[call-overload]
    quantization.require_whole_blocks(layout)
    return models


def _signature(model: nn.Module) -> tuple[type, dict[str, object]]:
    return type(model), {name: parameter.shape for name, parameter in model.named_parameters()}

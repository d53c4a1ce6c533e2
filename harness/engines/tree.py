"""The *tree*: a model and its task's modules under one set of names, so that an engine can treat them alike.

The *task* defines the loss, and may have modules of its own, such as a projection head or a teacher. If the task has no
modules, the model itself serves as the tree.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_BASE = "_harness_base"  # the model's attribute that holds the names of LoRA's base parameters


@dataclass(eq=False)
class Teacher:
    """A module of the task that never trains, and so needs no fp32 master weights.

    Attributes:
        path: The module's name in the tree.
        module: The module.
        dtype: The dtype in which its parameters are kept. With None, each keeps the dtype in which it was built.
        follows_ema: Whether the module is a copy of the model, with the model's moving average as its weights.
    """

    path: str
    module: nn.Module
    dtype: torch.dtype | None = None
    follows_ema: bool = False


class ModuleTree(nn.Module):
    """A module that lists the model's submodules under their usual names, and then the task's modules.

    Args:
        model: The user's model.
        task_modules: All modules of the task, by their names in the tree. The first one contains the others.
        teachers: The task's modules that never train.
    """

    def __init__(self, model: nn.Module, task_modules: dict[str, nn.Module], teachers: list[Teacher]) -> None:
        super().__init__()
        self.task_modules, self.teachers = task_modules, teachers
        self.task_path = next(iter(task_modules))
        self.model, self.task = model, task_modules[self.task_path]

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """Yield the model's modules and then the task's. torch lists parameters and buffers through this method too.

        `memo`, `prefix` and `remove_duplicate` are torch's arguments, and apply to the model's modules only.
        """
        yield from self.model.named_modules(memo, prefix, remove_duplicate)
        yield from self.task_modules.items()

    def get_submodule(self, target: str) -> nn.Module:
        """Return the module that `named_modules` lists under the name `target`."""
        return self.task_modules[target] if target in self.task_modules else self.model.get_submodule(target)


def model_of(tree: nn.Module) -> nn.Module:
    """Return the user's model within `tree`."""
    return tree.model if isinstance(tree, ModuleTree) else tree


def outermost_modules(tree: nn.Module) -> list[nn.Module]:
    """Return the model of `tree` and, if the task has modules, the module that contains them."""
    return [tree.model, tree.task] if isinstance(tree, ModuleTree) else [tree]


def mark_base(model: nn.Module, names: set[str]) -> None:
    """Mark the parameters of `model` with these `names` as LoRA's frozen base, which needs no fp32 master weights."""
    vars(model)[_BASE] = names


def base_of(tree: nn.Module) -> set[str]:
    """Return the names that `mark_base` recorded for the model of `tree`, or an empty set."""
    return vars(model_of(tree)).get(_BASE, set())

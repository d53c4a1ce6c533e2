"""A model and its task's modules under one set of names, so that an engine can treat them alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_BASE = "_harness_base"  # the attribute under which a model lists its base


@dataclass(eq=False)
class Teacher:
    """A module of the task that never trains. No sharding library sees it, so it needs no fp32 copy."""

    path: str
    module: nn.Module
    dtype: torch.dtype | None = None  # in which it is kept; None for each parameter's own
    follows_ema: bool = False  # whether it is a copy of the model, whose weights are the moving average


class Tree(nn.Module):
    """The model's modules keep their names. `task_modules` has the task's with theirs, the outermost first."""

    def __init__(self, model: nn.Module, task_modules: dict[str, nn.Module], teachers: list[Teacher]) -> None:
        super().__init__()
        self.task_modules, self.teachers = task_modules, teachers
        self.leaves_task_alone = False  # as the first release did, which neither trained it nor switched its mode
        self.task_path = next(iter(task_modules))
        self.model, self.task = model, task_modules[self.task_path]

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """torch lists parameters and buffers through this method too."""
        yield from self.model.named_modules(memo, prefix, remove_duplicate)
        yield from self.task_modules.items()

    def get_submodule(self, target: str) -> nn.Module:
        """The module that `named_modules` lists under this name."""
        return self.task_modules[target] if target in self.task_modules else self.model.get_submodule(target)


def model_of(tree: nn.Module) -> nn.Module:
    """The user's model. If the task has no modules, that is the whole tree."""
    return tree.model if isinstance(tree, Tree) else tree


def outermost_modules(tree: nn.Module) -> list[nn.Module]:
    """The model, and what holds the task's modules."""
    return [tree.model, tree.task] if isinstance(tree, Tree) else [tree]


def switched_modules(tree: nn.Module) -> list[nn.Module]:
    """Those of them that validation puts in eval mode."""
    return [tree.model] if isinstance(tree, Tree) and tree.leaves_task_alone else outermost_modules(tree)


def mark_base(model: nn.Module, names: set[str]) -> None:
    """Declare that these parameters never train, as LoRA's base. They are then kept as a teacher's are."""
    vars(model)[_BASE] = names


def base_of(tree: nn.Module) -> set[str]:
    """The names that were given to `mark_base`."""
    return vars(model_of(tree)).get(_BASE, set())

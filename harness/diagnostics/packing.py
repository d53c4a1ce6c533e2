"""Checks that the conversations which are packed into one row of tokens cannot attend to each other.

The check runs before the first update on such rows.
"""

from typing import Any

import torch
from torch import nn

from harness.data.chat.datasets import PackedConversations
from harness.data.loading.mixing import Mixture
from harness.data.loading.source import DataSource
from harness.data.text import IGNORE
from harness.diagnostics.trial import Inconclusive, Trial
from harness.errors import Refusal
from harness.tasks.causal_lm import CausalLM
from harness.tasks.task import TaskAdapter

_CURE = "Set data.pack=false."


def packed_dataset(data: DataSource) -> PackedConversations | None:
    """Return the dataset of `data` if it packs conversations into rows, and otherwise None.

    If the dataset is a mixture, return the first of its sources that packs conversations.
    """
    sources = data.dataset.sources.values() if isinstance(data.dataset, Mixture) else [data.dataset]
    return next((source for source in sources if isinstance(source, PackedConversations)), None)


def require_separate(trial: Trial, task: TaskAdapter, dataset: PackedConversations, data: DataSource) -> None:
    """Collective. Check that a conversation's loss depends on neither the tokens before it nor their number.

    Args:
        trial: Runs the task's code. The model must be in eval mode.
        task: The task that computes the loss.
        dataset: Supplies its shortest conversation, which is tried alone and after two different prefixes.
        data: The data that `dataset` belongs to, for its collate function.

    Raises:
        Refusal: The three losses differ, or the model takes no `position_ids`.
    """

    def loss(model: nn.Module, batch: Any, _count: float) -> float:
        if isinstance(task.inner, CausalLM):  # leaves out any auxiliary loss, which covers the whole row
            return float(CausalLM.evaluate(task.inner, model, batch)["loss"])
        return float(task.loss(model, batch))

    conversation = dataset.shortest()
    ids = conversation["input_ids"]
    no_labels = torch.full_like(ids, IGNORE)
    rows = [[{"input_ids": prefix, "labels": no_labels}, conversation] for prefix in (ids, ids[-1:].expand_as(ids))]
    rows.append([conversation])
    try:
        with trial.sandbox(task):
            first, second, alone = (trial.call(loss, [dataset.pack(row)], data.split.collate)[0] for row in rows)
    except Inconclusive as error:
        if "position_ids" not in str(error) and "argument" not in str(error):
            return  # the first step reports the error in full
        raise Refusal(f"packed rows need a model that takes position_ids, and {error}.", _CURE) from None
    # Replacing the prefix by another of the same length leaves the loss exactly the same, except in a mixture of
    # experts. In such a model, an expert's batch depends on the other tokens, which changes the rounding.
    has_experts = any("expert" in param.name for param in trial.engine.layout.params)
    prefix_tolerance = 5e-3 if has_experts and not trial.is_exact else 1e-6
    length_tolerance = 1e-4 if trial.is_exact else 5e-2
    size = 1 + abs(first)
    if abs(first - second) > prefix_tolerance * size or abs(first - alone) > length_tolerance * size:
        raise Refusal(
            f"{type(trial.engine.model).__name__} lets the conversations of a packed row see each other: the same "
            f"conversation has a loss of {alone:.6g} alone, {first:.6g} after one prefix, and {second:.6g} after "
            "another.",
            _CURE,
        )

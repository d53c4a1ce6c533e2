"""Before the first update on packed rows: a trial that the model keeps a row's conversations apart."""

from typing import Any

import torch

from harness.data.chat.datasets import PackedConversations
from harness.data.loading.mixing import Mixture
from harness.data.loading.source import DataSource
from harness.data.text import IGNORE
from harness.engines.base import Engine
from harness.errors import Refusal, first_line
from harness.pulse import phase
from harness.tasks.causal_lm import CausalLM
from harness.tasks.task import TaskAdapter
from harness.training.validation import Evaluator

_CURE = "Set data.pack=false."


def run(evaluator: Evaluator, task: TaskAdapter, data: DataSource, engine: Engine) -> None:
    """Collective. A conversation's loss must not depend on what comes before it in the row, or on how much."""
    sources = data.dataset.sources.values() if isinstance(data.dataset, Mixture) else [data.dataset]
    if (dataset := next((it for it in sources if isinstance(it, PackedConversations)), None)) is None:
        return
    own = dataset.shortest()
    ids = own["input_ids"]
    before = [{"input_ids": it, "labels": torch.full_like(ids, IGNORE)} for it in (ids, ids[-1:].expand_as(ids))]
    batches = [data.split.collate([dataset.pack(row)]) for row in ([before[0], own], [before[1], own], [own])]

    def loss(model: Any, batch: Any) -> float:
        if isinstance(task.inner, CausalLM):  # without an auxiliary loss, which is over the whole row
            return float(CausalLM.evaluate(task.inner, model, batch)["loss"])
        return float(task.loss(model, batch))

    try:
        with phase("check"), evaluator.active():
            first, second, alone = (evaluator.try_out(task, loss, it) for it in batches)
    except TypeError as error:
        raise Refusal(f"packed rows need a model that takes position_ids: {first_line(error)}.", _CURE) from None
    # Experts see other batches when other tokens are routed to them, which rounds otherwise. All else repeats exactly.
    has_experts = any("expert" in param.name for param in engine.layout.params)
    is_rough = engine.precision.is_mixed or engine.precision.config.tf32
    exact, rough = (5e-3 if has_experts else 1e-6, 5e-2) if is_rough else (1e-6, 1e-4)
    leaks = abs(first - second) > exact * (1 + abs(first)) or abs(first - alone) > rough * (1 + abs(first))
    if any(engine.world.gather(leaks)):
        raise Refusal(
            f"{type(engine.model).__name__} lets the conversations of a packed row see each other: one's loss is "
            f"{alone:.6g} alone, and {first:.6g} and {second:.6g} after two others.",
            _CURE,
        )

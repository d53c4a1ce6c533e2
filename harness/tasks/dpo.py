"""`task=dpo`: direct preference optimization (Rafailov et al., 2023), on pairs of a chosen and a rejected reply."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.init import adapters
from harness.init.teachers import frozen
from harness.tasks.causal_lm import run_language_model


class DPO:
    """A batch has `input_ids`, `attention_mask` and shifted `labels`, each pairs x 2 x tokens, the chosen reply first.

    `reference` is a model as `harness.frozen` takes it. Without one, it is the model as the run began: with its
    adapters switched off if that gives the same, and otherwise as a frozen copy.
    """

    monitor = "val/loss"
    metric_names = ("accuracy", "margin", "chosen_reward", "rejected_reward")
    higher_is_better = {"accuracy": True, "margin": True, "chosen_reward": True, "rejected_reward": False}

    def __init__(
        self,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        dropout: bool = False,
        reference: Any = None,
        reference_weights: str | Path | None = None,
    ) -> None:
        if not (
            all(isinstance(it, int | float) for it in (beta, label_smoothing)) and beta > 0 <= label_smoothing < 0.5
        ):
            raise Refusal(
                f"task.beta is {beta!r} and task.label_smoothing {label_smoothing!r}.", "Use above 0, and 0 to 0.5."
            )
        if reference is None and reference_weights:
            raise Refusal("task.reference_weights is set, but no model to load them into.", "Set task.reference too.")
        self.beta, self.label_smoothing, self.dropout = beta, label_smoothing, dropout
        self.reference = None if reference is None else frozen(reference, reference_weights)

    def expect_model(self, model: nn.Module, copy: Callable[[], nn.Module], loads_weights: bool) -> list[str]:
        """Choose the reference. The Trainer calls this, with a function that makes the model as the run begins."""
        if self.reference is None and not adapters.start_as_base(model, loads_weights):
            self.reference = copy()
        notes = [] if self.reference else ["the reference model is the base: the same model, with its adapters off"]
        if not self.dropout and any(isinstance(it, nn.Dropout) and it.p for it in model.modules()):
            notes.append(
                "dropout is off, as is usual for DPO, so that only training moves the rewards; see task.dropout"
            )
        return notes

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The mean over the pairs, with the rewards and the share of pairs that are ranked rightly."""
        return {name: it.mean() for name, it in self._by_pair(model, batch).items()}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The same as sums, and each pair's margin."""
        values = self._by_pair(model, batch)
        return {name: it.double().sum() for name, it in values.items()} | {"each/margin": values["margin"]}

    def _by_pair(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        if not isinstance(batch, Mapping) or getattr(batch.get("labels"), "ndim", 0) != 3:
            raise Refusal("task=dpo needs pairs of replies.", "Give data=chat records with chosen and rejected.")
        reference = model if self.reference is None else self.reference
        with (
            torch.no_grad(),
            _in_eval_mode(reference),
            adapters.switched_off(model) if reference is model else nullcontext(),
        ):
            before = _log_probabilities(reference, batch)
        with nullcontext() if self.dropout else _in_eval_mode(model):
            chosen, rejected = (self.beta * (_log_probabilities(model, batch) - before)).unbind(1)
        margin, smoothing = chosen - rejected, self.label_smoothing
        loss = -(1 - smoothing) * nn.functional.logsigmoid(margin) - smoothing * nn.functional.logsigmoid(-margin)
        rewards = {"margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
        return {"loss": loss, "accuracy": (margin > 0).float(), **rewards}


def _log_probabilities(model: nn.Module, batch: Any) -> Tensor:
    """Of each whole reply, as pairs x 2."""
    inputs = {key: it.flatten(0, 1) for key, it in batch.items() if isinstance(it, Tensor)}
    labels = inputs.pop("labels")
    logits = run_language_model(model, inputs, with_aux_loss=False)[0]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return -losses.view_as(labels).sum(1).view(-1, 2)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Only the flags: a module's own `train` may do more, such as merging weights."""
    training = [it for it in model.modules() if it.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True

"""`task=dpo`: direct preference optimization (Rafailov et al., 2023), on pairs of a chosen and a rejected reply."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid

from harness.errors import Refusal
from harness.init.teachers import frozen
from harness.pretrained import adapters
from harness.tasks.causal_lm import run_language_model


class DPO:
    """The DPO loss, which compares the model's log-probabilities of two replies with those of a reference model.

    A batch has `input_ids`, `attention_mask` and shifted `labels`. Each has the shape (pairs, 2, tokens), with the
    chosen reply first.

    Args:
        beta: A reply's reward is this factor times the log of its probability ratio between model and reference.
        label_smoothing: The share of pairs that are assumed to be labelled the wrong way round.
        dropout: Whether the model's dropout stays on in training.
        reference: The reference model, in any form that `harness.frozen` takes. None means the model as it was when
            the run began. If only LoRA's adapters train, and they start without effect, that is the model with them
            switched off. Otherwise it is a frozen copy.
        reference_weights: The weights to load into `reference`.

    Raises:
        Refusal: `beta` or `label_smoothing` is out of range, or there are `reference_weights` but no `reference`.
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
        are_numbers = isinstance(beta, int | float) and isinstance(label_smoothing, int | float)
        if not (are_numbers and beta > 0 and 0 <= label_smoothing < 0.5):
            raise Refusal(
                f"task.beta is {beta!r} and task.label_smoothing {label_smoothing!r}.", "Use above 0, and 0 to 0.5."
            )
        if reference is None and reference_weights:
            raise Refusal("task.reference_weights is set, but no model to load them into.", "Set task.reference too.")
        self.beta, self.label_smoothing, self.dropout = beta, label_smoothing, dropout
        self.reference = None if reference is None else frozen(reference, reference_weights)

    def expect_model(self, model: nn.Module, copy: Callable[[], nn.Module], loads_weights: bool) -> list[str]:
        """Choose the reference model if none was given, and return notes for the user. The Trainer calls this.

        Args:
            model: The model to train, before it is sharded.
            copy: Builds a frozen copy of the model with the weights that the run begins with.
            loads_weights: Whether `init.weights` is set. Those weights may include adapters that are already trained.
        """
        if self.reference is None and not adapters.starts_as_base(model, loads_weights):
            self.reference = copy()
        notes = [] if self.reference else ["the reference model is the base: the same model, with its adapters off"]
        if not self.dropout and any(isinstance(module, nn.Dropout) and module.p for module in model.modules()):
            notes.append(
                "dropout is off, as is usual for DPO, so that only training moves the rewards; see task.dropout"
            )
        return notes

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the loss, the two rewards, their margin and the ranking's accuracy, each averaged over the pairs."""
        return {name: values.mean() for name, values in self._per_pair(model, batch).items()}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the loss and each metric summed over the pairs, and also each pair's margin."""
        per_pair = self._per_pair(model, batch)
        return {name: values.double().sum() for name, values in per_pair.items()} | {"each/margin": per_pair["margin"]}

    def _per_pair(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Run the reference and the model, and return the loss and the metrics with one value per pair."""
        if not isinstance(batch, Mapping) or getattr(batch.get("labels"), "ndim", 0) != 3:
            raise Refusal("task=dpo needs pairs of replies.", "Give data=chat records with chosen and rejected.")
        reference = model if self.reference is None else self.reference
        without_adapters = adapters.disabled(model) if reference is model else nullcontext()
        with torch.no_grad(), _in_eval_mode(reference), without_adapters:
            reference_log_probs = _log_probabilities(reference, batch)
        with nullcontext() if self.dropout else _in_eval_mode(model):
            chosen, rejected = (self.beta * (_log_probabilities(model, batch) - reference_log_probs)).unbind(1)
        margin = chosen - rejected
        return {
            "loss": -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin),
            "accuracy": (margin > 0).float(),
            "margin": margin,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }


def _log_probabilities(model: nn.Module, batch: Any) -> Tensor:
    """Return the log-probability of each whole reply, in the shape (pairs, 2)."""
    inputs = {key: value.flatten(0, 1) for key, value in batch.items() if isinstance(value, Tensor)}
    labels = inputs.pop("labels")
    logits, _ = run_language_model(model, inputs, with_aux_loss=False)
    losses = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return -losses.view_as(labels).sum(1).view(-1, 2)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Clear the modules' `training` flags inside the block. Calling `eval()` might do more, such as merge weights."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True

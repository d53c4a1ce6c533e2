"""`task=dpo`: direct preference optimization (Rafailov et al., 2023), and its relatives, on pairs of replies."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from harness.config.parse import Switch, setting_value
from harness.errors import Refusal
from harness.init.teachers import frozen
from harness.pretrained import adapters
from harness.tasks.causal_lm import token_losses
from harness.tasks.generation import Generation, Prompts, decoder_prompts
from harness.tasks.supervised import IGNORE


class DPO:
    """The DPO loss, which compares the model's log-probabilities of two replies with those of a reference model.

    A batch has `input_ids`, `attention_mask` and shifted `labels`. Each has the shape (pairs, 2, tokens), with the
    chosen reply first.

    Args:
        beta: A reply's reward is this factor times the log of its probability ratio between model and reference.
        label_smoothing: The share of pairs that are assumed to be labelled the wrong way round.
        dropout: Whether the model's dropout stays on in training.
        reference: The reference model, in any form that `harness.frozen` takes. None means the model as it was when
            the run began. That usually takes a frozen copy of the model. No copy is made if only LoRA's adapters train
            and they start with no effect: the model itself is then the reference, with its adapters switched off.
        reference_weights: The weights to load into `reference`.
        loss_type: The loss, by its name in the trl library. "sigmoid" is DPO, which sums the log-probabilities of a
            reply's tokens. The other losses average them: "sigmoid_norm" is length-normalised DPO, "ipo" has a squared
            loss, and "simpo" needs no reference model.
        simpo_gamma: For "simpo", the margin by which the chosen reply's reward should exceed the rejected one's.
        generate: As in `CausalLM`. Each generated text is scored against the chosen reply.
        text_metrics: As in `CausalLM`.

    Raises:
        Refusal: A setting is out of range, or conflicts with another setting.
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
        loss_type: str = "sigmoid",
        simpo_gamma: float = 0.5,
        generate: Mapping[str, Any] | None = None,
        text_metrics: Any = None,
    ) -> None:
        self.beta = setting_value(float, beta, "task.beta", above=0)
        self.label_smoothing = setting_value(float, label_smoothing, "task.label_smoothing", least=0, below=0.5)
        self.dropout = setting_value(Switch, dropout, "task.dropout")
        if reference is None and reference_weights:
            raise Refusal("task.reference_weights is set, but no model to load them into.", "Set task.reference too.")
        self.loss_type = setting_value(Literal["sigmoid", "sigmoid_norm", "ipo", "simpo"], loss_type, "task.loss_type")
        self.simpo_gamma = setting_value(float, simpo_gamma, "task.simpo_gamma", least=0)
        if loss_type == "ipo" and label_smoothing:
            raise Refusal("task.loss_type=ipo has no label smoothing.", "Leave task.label_smoothing at 0.")
        if loss_type == "simpo" and reference is not None:
            raise Refusal("task.loss_type=simpo has no reference model.", "Leave task.reference out.")
        self.generation = Generation.if_given(generate, text_metrics)
        self.reference = None if reference is None else frozen(reference, reference_weights)

    def expect_model(self, model: nn.Module, copy: Callable[[], nn.Module], loads_weights: bool) -> list[str]:
        """Choose the reference model if none was given, and return notes for the user. The Trainer calls this.

        Args:
            model: The model to train, before it is sharded.
            copy: Builds a frozen copy of the model with the weights that the run begins with.
            loads_weights: Whether `init.weights` is set. Those weights may include adapters that are already trained.
        """
        notes = []
        if self.reference is None and self.loss_type != "simpo":
            if adapters.starts_as_base(model, loads_weights):
                notes.append("the reference model is the base: the same model, with its adapters off")
            else:
                self.reference = copy()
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

    def prompts(self, batch: Any) -> Prompts:
        """Return the prompt of each pair in `batch`, with the chosen reply as the text to score against."""
        if getattr(batch.get("labels"), "ndim", 0) == 3:
            batch = {key: value[:, 0] for key, value in batch.items() if isinstance(value, Tensor)}
        return decoder_prompts(batch, has_replies=True)

    def _per_pair(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Run the reference and the model, and return the loss and the metrics with one value per pair."""
        if not isinstance(batch, Mapping) or getattr(batch.get("labels"), "ndim", 0) != 3:
            raise Refusal("task=dpo needs pairs of replies.", "Give data=chat records with chosen and rejected.")
        reference_log_probs: Tensor | float = 0.0
        if self.loss_type != "simpo":
            reference = model if self.reference is None else self.reference
            without_adapters = adapters.disabled(model) if reference is model else nullcontext()
            with torch.no_grad(), _in_eval_mode(reference), without_adapters:
                reference_log_probs = _log_probabilities(reference, batch)
        with nullcontext() if self.dropout else _in_eval_mode(model):
            scores = _log_probabilities(model, batch) - reference_log_probs
        if self.loss_type != "sigmoid":
            scores = scores / (batch["labels"] != IGNORE).sum(2).clamp(min=1)
        chosen, rejected = (self.beta * scores).unbind(1)
        margin = chosen - rejected
        if self.loss_type == "ipo":
            loss = ((margin - 0.5) / self.beta).square()
        else:
            excess = margin - self.simpo_gamma if self.loss_type == "simpo" else margin
            loss = -(1 - self.label_smoothing) * logsigmoid(excess) - self.label_smoothing * logsigmoid(-excess)
        return {
            "loss": loss,
            "accuracy": (margin > 0).float(),
            "margin": margin,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }


def _log_probabilities(model: nn.Module, batch: Any) -> Tensor:
    """Return the log-probability of each whole reply, in the shape (pairs, 2)."""
    inputs = {key: value.flatten(0, 1) for key, value in batch.items() if isinstance(value, Tensor)}
    labels = inputs.pop("labels")
    return -token_losses(model, inputs, labels).sum(1).view(-1, 2)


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

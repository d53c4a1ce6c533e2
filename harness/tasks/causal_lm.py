"""`task=causal_lm`: the targets are the next tokens already, with -100 where there is nothing to predict."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint.conversions import is_transformers_model
from harness.checkpoint.description import unwrapped
from harness.errors import Refusal
from harness.tasks import chunked_loss
from harness.tasks.deferred_logits import DeferredLogits, deferring
from harness.tasks.supervised import IGNORE, Supervised, logits_in, logits_of, unpack


class CausalLM(Supervised):
    """Cross-entropy over the tokens that have a target; with `aux_loss`, plus what a model from transformers adds."""

    monitor = "val/loss"
    metric_names = ("perplexity", "accuracy", "tokens")
    higher_is_better = {"perplexity": False, "accuracy": True}
    counts_tokens = True
    _shift_checked = False
    aux_loss = chunked_loss = True
    began_without_aux_loss = False  # as a run of the first release did

    def __init__(self, label_smoothing: float = 0.0, aux_loss: bool = True, chunked_loss: bool = True) -> None:
        super().__init__(label_smoothing)
        self.aux_loss, self.chunked_loss = aux_loss, chunked_loss

    def expect_model(self, model: Any, *_: Any) -> list[str]:
        """Returns a note for a model that would see the tokens which it is to predict."""
        is_bert = is_transformers_model(model) and any(
            getattr(it, "is_causal", None) is False for it in model.modules()
        )
        if is_bert and getattr(model.config, "is_decoder", None) is False and not model.config.is_encoder_decoder:
            return [f"{type(model).__name__} SEES the tokens that it is to predict; add +model.is_decoder=true"]
        return []

    def count(self, batch: Any) -> float:
        """The tokens that have a target. The first call also checks that the targets are shifted."""
        if not self._shift_checked:
            self._shift_checked = True
            _require_shifted(*unpack(batch))
        return super().count(batch)

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """The mean cross-entropy. With an auxiliary loss: their sum, and the parts `cross_entropy` and `aux_loss`."""
        inputs, targets = self._unpack(batch)
        # A subclass that builds on this method expects one tensor, and has added what it wants itself.
        is_own = type(self).loss is CausalLM.loss and self.aux_loss and not self.began_without_aux_loss
        logits, auxiliary = self._perhaps_deferred(model, inputs, targets, with_aux_loss=is_own)
        if isinstance(logits, DeferredLogits):
            total = chunked_loss.summed_loss(logits, targets.reshape(-1).long(), self.label_smoothing)
            loss = total / (targets != IGNORE).sum().clamp(min=1)
        else:
            loss = self._cross_entropy(*self._rows(logits, targets))
        return loss if auxiliary is None else {"loss": loss + auxiliary, "cross_entropy": loss, "aux_loss": auxiliary}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The summed loss and hits, and each sample's mean loss."""
        inputs, targets = self._unpack(batch)
        logits = self._perhaps_deferred(model, inputs, targets, with_aux_loss=False)[0]
        if isinstance(logits, DeferredLogits):
            losses, guesses = chunked_loss.losses_and_guesses(logits, targets := targets.reshape(-1).long())
        else:
            logits, targets = self._rows(logits, targets)
            losses, guesses = nn.functional.cross_entropy(logits, targets, reduction="none"), logits.argmax(1)
        losses = losses.view(len(unpack(batch)[1]), -1)
        tokens = (targets != IGNORE).view_as(losses).sum(1)
        return {
            "loss": losses.double().sum(),
            "hits": (guesses == targets).sum(),
            "each/loss": losses.sum(1) / tokens.clamp(min=1),
            "each/tokens": tokens,
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Perplexity, accuracy, and the number of tokens."""
        return {"perplexity": (totals["loss"] / count).exp(), "accuracy": totals["hits"] / count, "tokens": count}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """The likeliest next token after each position."""
        return {"next_tokens": logits_of(model, inputs).argmax(-1)}

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, targets = unpack(batch)
        if (
            targets.dim() == 3
            and not targets.is_floating_point()
            and isinstance(inputs, Mapping)
            and targets.shape[1] == 2
        ):
            raise Refusal("the data has pairs of a chosen and a rejected reply.", "Use task=dpo.")
        return inputs, targets

    def _perhaps_deferred(self, model: nn.Module, inputs: Any, targets: Tensor, with_aux_loss: bool) -> tuple[Any, Any]:
        """A subclass may want the logits, and a run of the first release goes on with the rounding that it had."""
        if (
            type(self) is not CausalLM
            or not self.chunked_loss
            or self.began_without_aux_loss
            or targets.is_floating_point()
        ):
            return self._output(model, inputs, targets, with_aux_loss)
        with deferring(model):
            logits: Any
            logits, auxiliary = self._output(model, inputs, targets, with_aux_loss)
        if isinstance(logits, DeferredLogits):
            self._require_fit(logits.shape, targets)
            logits = logits.whole if logits.is_computed else logits
        return logits, auxiliary

    def _logits(self, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        return self._output(model, inputs, targets, with_aux_loss=False)[0]

    def _output(self, model: nn.Module, inputs: Any, targets: Tensor, with_aux_loss: bool) -> tuple[Tensor, Any]:
        return run_language_model(model, inputs, with_aux_loss)


def run_language_model(model: nn.Module, inputs: Any, with_aux_loss: bool) -> tuple[Tensor, Tensor | None]:
    """The logits; and what a model from transformers adds to the cross-entropy in its own loss, if anything."""
    core = unwrapped(model)
    if not is_transformers_model(core):
        if (
            isinstance(inputs, Mapping)
            and inputs.keys() == {"input_ids", "attention_mask"}
            and _takes_tokens_alone(model)
        ):
            inputs = inputs["input_ids"]  # a causal model never sees the padding on the right
        return logits_of(model, inputs), None
    if isinstance(inputs, tuple | list):
        return logits_of(model, inputs), None
    inputs = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    if "position_ids" in inputs:  # with a cache, transformers lets the documents of a packed row see each other
        inputs = {"use_cache": False, **inputs}
    config = core.config.get_text_config()
    if not (
        with_aux_loss and (getattr(config, "output_router_logits", False) or getattr(config, "z_loss_coefficient", 0))
    ):
        return logits_in(model(**inputs)), None
    # Given labels, the model adds its other terms, with its own weights, to what its `loss_function` returns.
    usual, calls = core.loss_function, []

    def nothing(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        calls.append(True)
        return logits.new_zeros((), dtype=torch.float32)

    core.loss_function = nothing
    try:
        output = model(**inputs, labels=inputs["input_ids"])
    finally:
        core.loss_function = usual
    if not calls:
        raise Refusal(
            f"{type(core).__name__} has an auxiliary loss that cannot be told from its cross-entropy.",
            "Write a task that returns the model's own loss, or set task.aux_loss=false.",
        )
    return output.logits, output.loss


def _takes_tokens_alone(model: nn.Module) -> bool:
    arguments = list(inspect.signature(model.forward).parameters.values())
    return len(arguments) == 1 and arguments[0].kind is arguments[0].POSITIONAL_OR_KEYWORD


def _require_shifted(inputs: Any, targets: Tensor) -> None:
    """transformers' collators leave the shift to the model. Trained on those, a model learns to copy its input."""
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if isinstance(tokens, Tensor) and tokens.shape == targets.shape:
        counted = targets != IGNORE
        if len(targets[counted].unique()) > 4 and bool((tokens == targets)[counted].all()):
            raise Refusal(
                "the targets equal the inputs, but causal_lm wants them shifted: target[i] is input[i + 1].",
                "Return tokens[:-1] and tokens[1:].",
            )

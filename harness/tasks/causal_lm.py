"""`task=causal_lm`: the targets are the next tokens already, with -100 where there is nothing to predict."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from harness.errors import Refusal
from harness.tasks.supervised import IGNORE, Supervised, logits_of, unpack


class CausalLM(Supervised):
    """Cross-entropy over the tokens that have a target."""

    monitor = "val/loss"
    metric_names = ("perplexity", "accuracy", "tokens")
    higher_is_better = {"perplexity": False, "accuracy": True}
    counts_tokens = True
    _shift_checked = False

    def count(self, batch: Any) -> float:
        """The tokens that have a target. The first call also checks that the targets are shifted."""
        if not self._shift_checked:
            self._shift_checked = True
            _require_shifted(*unpack(batch))
        return super().count(batch)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The summed loss and hits, and each sample's mean loss."""
        logits, targets = self._flat(model, batch)
        losses = nn.functional.cross_entropy(logits, targets, reduction="none").view(len(unpack(batch)[1]), -1)
        tokens = (targets != IGNORE).view_as(losses).sum(1)
        return {
            "loss": losses.double().sum(),
            "hits": (logits.argmax(1) == targets).sum(),
            "each/loss": losses.sum(1) / tokens.clamp(min=1),
            "each/tokens": tokens,
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Perplexity, accuracy, and the number of tokens."""
        return {"perplexity": (totals["loss"] / count).exp(), "accuracy": totals["hits"] / count, "tokens": count}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """The likeliest next token after each position."""
        return {"next_tokens": logits_of(model, inputs).argmax(-1)}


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

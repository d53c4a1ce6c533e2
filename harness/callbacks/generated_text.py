"""The callback that shows a language model's own text among the pictures of `log.pictures`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from harness.tasks.supervised import logits_of

if TYPE_CHECKING:
    from harness import Trainer

_PROMPT, _NEW = 16, 32  # tokens


class GeneratedText:
    """After each validation, logs a greedy continuation of the start of `tokens` as `val/generated`."""

    makes_requests = False

    def __init__(self, tokens: torch.Tensor, decode: Callable[[list[int]], str]) -> None:
        self._tokens, self._decode = tokens[None, : _PROMPT + _NEW], decode

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        """Generate, and log the text with `»` after the prompt."""
        # A window of fixed length needs no recompilation; a causal model does not see what lies past the position.
        tokens = self._tokens.to(trainer.device, copy=True)
        prompt = min(_PROMPT, max(1, tokens.shape[1] // 2))
        with trainer.evaluating():
            for position in range(prompt, tokens.shape[1]):
                tokens[0, position] = torch.argmax(trainer.run(partial(logits_of, inputs=tokens))[0, position - 1])
        halves = (self._decode(half.tolist()) for half in (tokens[0, :prompt], tokens[0, prompt:]))
        trainer.log_text("val/generated", "»".join(halves))

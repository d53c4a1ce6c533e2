"""The callback that logs a sample of a language model's text when `log.pictures` is on."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from harness.tasks.supervised import compute_logits

if TYPE_CHECKING:
    from harness import Trainer

_PROMPT_TOKENS, _NEW_TOKENS = 16, 32


class GeneratedText:
    """After each validation, logs a greedy continuation of a prompt as `val/generated`.

    Args:
        tokens: One sample's token ids. The first few are the prompt.
        decode: Turns token ids into text.
    """

    makes_requests = False

    def __init__(self, tokens: torch.Tensor, decode: Callable[[list[int]], str]) -> None:
        self._tokens, self._decode = tokens[None, : _PROMPT_TOKENS + _NEW_TOKENS], decode

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        """Collective. Generate the continuation, and log the text with `»` after the prompt."""
        # The model always gets all of `tokens`, since a growing input would make a compiled model recompile. The tokens
        # that are not generated yet do no harm: a causal model's prediction for `position` depends only on the tokens
        # before it.
        tokens = self._tokens.to(trainer.device, copy=True)
        prompt = min(_PROMPT_TOKENS, max(1, tokens.shape[1] // 2))
        with trainer.evaluating():
            for position in range(prompt, tokens.shape[1]):
                tokens[0, position] = torch.argmax(trainer.run(partial(compute_logits, inputs=tokens))[0, position - 1])
        halves = (self._decode(half.tolist()) for half in (tokens[0, :prompt], tokens[0, prompt:]))
        trainer.log_text("val/generated", "»".join(halves))

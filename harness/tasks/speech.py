"""`task=speech`: speech recognition with an encoder-decoder model, such as Whisper."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from harness.tasks.seq2seq import Seq2Seq
from harness.tasks.supervised import IGNORE, unpack


class Speech(Seq2Seq):
    """Cross-entropy over a transcript's tokens. Validation transcribes each recording, and reports the error rates.

    Args:
        label_smoothing: As in torch. It applies to training alone.
        generate: Arguments of the model's `generate`. With None, validation reports only the loss.
        text_metrics: As in `CausalLM`. The default is the word and character error rates.
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        generate: Mapping[str, Any] | None = MappingProxyType({}),
        text_metrics: Any = None,
    ) -> None:
        if generate is not None and text_metrics is None:
            text_metrics = ("wer", "normalized_wer", "cer")
        super().__init__(label_smoothing, generate=generate, text_metrics=text_metrics)
        if self.generation and "wer" in (self.generation.metrics.names or ()):
            self.monitor = "val/wer"

    def tokens(self, batch: Any) -> int:
        """Return the number of tokens in the transcripts of `batch`."""
        return int((unpack(batch)[1] != IGNORE).sum())

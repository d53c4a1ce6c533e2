"""`task=seq2seq`: an encoder-decoder model from transformers, trained on its target tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.tasks.causal_lm import CausalLM
from harness.tasks.supervised import IGNORE, Supervised


class Seq2Seq(CausalLM):
    """The labels are not shifted: the model makes its decoder's inputs from them."""

    def __init__(self, label_smoothing: float = 0.0, aux_loss: bool = True, max_new_tokens: int = 128) -> None:
        super().__init__(label_smoothing, aux_loss)
        self.max_new_tokens = max_new_tokens

    def expect_model(self, model: Any, *_: Any) -> list[str]:
        """Refuse a model with no encoder."""
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise Refusal("task=seq2seq needs an encoder-decoder model from transformers.", "Use model=hf_seq2seq.")
        return []

    def count(self, batch: Any) -> float:
        """The target tokens."""
        return Supervised.count(self, batch)

    def predict(self, model: Any, inputs: Any) -> dict[str, Any]:
        """What the model generates, with its own generation settings."""
        inputs = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
        generated = model.generate(**inputs, max_new_tokens=self.max_new_tokens, synced_gpus=False)
        return {"generated": generated.tolist()}

    def _output(self, model: nn.Module, inputs: Any, targets: Tensor, with_aux_loss: bool) -> tuple[Tensor, Any]:
        output = model(**(inputs if isinstance(inputs, dict) else {"input_ids": inputs}), labels=targets)
        if not (with_aux_loss and any(key.endswith("aux_loss") and torch.is_tensor(it) for key, it in output.items())):
            return output.logits, None
        own = nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORE)
        return output.logits, output.loss - own

"""`task=seq2seq`: trains an encoder-decoder model from transformers on its target tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.config.parse import setting_value
from harness.data.loading.splits import LABEL_KEYS
from harness.errors import Refusal
from harness.tasks.causal_lm import CausalLM, count_input_tokens
from harness.tasks.generation import Prompts
from harness.tasks.supervised import IGNORE, Supervised, unpack


class Seq2Seq(CausalLM):
    """Cross-entropy over the target tokens. The data does not shift the targets, since the model does that.

    Args:
        label_smoothing: As in torch. It applies to training alone.
        aux_loss: Whether to add the model's auxiliary loss, such as a router's balancing loss.
        max_new_tokens: The most tokens that `predict` generates. None means the limit in the model's generation config,
            or 128 if that config has none.
        z_loss: As in `CausalLM`.
        generate: As in `CausalLM`.
        text_metrics: As in `CausalLM`.
    """

    metric_names = ("perplexity", "accuracy", "tokens")  # type: ignore[assignment]

    def __init__(
        self,
        label_smoothing: float = 0.0,
        aux_loss: bool = True,
        max_new_tokens: int | None = None,
        z_loss: float = 0.0,
        generate: Mapping[str, Any] | None = None,
        text_metrics: Any = None,
    ) -> None:
        if max_new_tokens and isinstance(generate, Mapping):
            generate = {"max_new_tokens": max_new_tokens, **generate}
        # `chunked_loss` is False: the model is given the labels, and needs the full logits to compute its own loss.
        super().__init__(label_smoothing, aux_loss, False, z_loss, generate, text_metrics)
        self.max_new_tokens = setting_value(int | None, max_new_tokens, "task.max_new_tokens", least=1)

    def expect_model(self, model: Any, *_: Any) -> list[str]:
        """Refuse a model that is not an encoder-decoder. Returns no notes."""
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise Refusal("task=seq2seq needs an encoder-decoder model from transformers.", "Use model=hf_seq2seq.")
        return []

    def count(self, batch: Any) -> float:
        """Return the number of target tokens, without `CausalLM`'s checks of the shift and the padding."""
        return Supervised.count(self, batch)

    def tokens(self, batch: Any) -> int:
        """Return the number of target tokens, plus the number of source tokens if the sources have a mask."""
        inputs, targets = unpack(batch)
        has_mask = isinstance(inputs, dict) and "attention_mask" in inputs
        return int((targets != IGNORE).sum()) + (count_input_tokens(inputs, targets) if has_mask else 0)

    def prompts(self, batch: Any) -> Prompts:
        """Return the encoder's inputs in `batch`, and each sample's target tokens if it has any."""
        if isinstance(batch, Mapping) and not any(key in batch for key in LABEL_KEYS):
            return Prompts({key: value for key, value in batch.items() if isinstance(value, Tensor)}, None)
        inputs, targets = unpack(batch)
        inputs = inputs if isinstance(inputs, Mapping) else {"inputs": inputs}
        encoded = {key: value for key, value in inputs.items() if not key.startswith("decoder_")}
        return Prompts(encoded, [row[row != IGNORE].tolist() for row in targets])

    def predict(self, model: Any, inputs: Any) -> dict[str, Any]:
        """Return the token ids that the model generates with its own generation settings."""
        limit = self.max_new_tokens or model.generation_config.max_new_tokens or 128
        generated = model.generate(**_as_kwargs(model, inputs), max_new_tokens=limit, synced_gpus=False)
        return {"generated": generated.tolist()}

    def _forward(self, model: nn.Module, inputs: Any, targets: Tensor, with_aux_loss: bool) -> tuple[Any, Any]:
        """Return the logits and the auxiliary loss, which is the model's own loss minus the cross-entropy."""
        output = model(**({"use_cache": False} | _as_kwargs(model, inputs)), labels=targets)
        if with_aux_loss and any(key.endswith("aux_loss") and torch.is_tensor(value) for key, value in output.items()):
            cross_entropy = nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten())
            return output.logits, output.loss - cross_entropy
        return output.logits, None


def _as_kwargs(model: Any, inputs: Any) -> dict[str, Any]:
    """Return the inputs by name. A lone tensor is the model's main input, such as a speech model's `input_features`."""
    return inputs if isinstance(inputs, dict) else {getattr(model, "main_input_name", "input_ids"): inputs}

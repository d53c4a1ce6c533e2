"""Dropping the generation settings that a model has inherited, where they would contradict its fine-tuning.

A model that was published for summaries may have `min_length=56`, for example, and then be tuned to give short answers.
"""

from pathlib import Path
from typing import Any

from harness.checkpoint.format.manifest import Manifest
from harness.pretrained import hub

# These settings forbid or favour some outputs, and were chosen for the published model's task. Settings that say how to
# search or sample are kept.
_CONSTRAINTS = (
    *("min_length", "min_new_tokens", "max_length", "max_new_tokens", "length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "repetition_penalty", "encoder_repetition_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "exponential_decay_length_penalty"),
)


def overrides(settings: dict[str, Any], source: Path | None, manifest: Manifest) -> dict[str, Any]:
    """Return the generation settings to replace in a fine-tuned model. A value of None removes that setting.

    Args:
        settings: The model's generation config. Values that differ from the published ones are the user's, and stay.
        source: The folder of the published model. If it is None, every setting counts as the user's.
        manifest: The manifest of the run's checkpoint, whose `preparation` describes the training targets.
    """
    inherited = hub.config_in(source) | hub.config_in(source, "generation_config.json") if source else {}
    preparation = manifest.get("preparation", {})
    is_text_model = "tokenizer" in preparation  # a speech model, say, still needs to suppress its tokens
    keys = [key for key in _CONSTRAINTS if is_text_model or "suppress" not in key]
    if preparation.get("first_target_token") not in (None, settings.get("forced_bos_token_id")):
        keys.append("forced_bos_token_id")
    changed: dict[str, Any] = {key: None for key in keys if key in settings and settings[key] == inherited.get(key)}
    if (limit := preparation.get("max_target_length")) and (settings | changed).get("max_new_tokens") is None:
        changed["max_new_tokens"] = limit
    return changed

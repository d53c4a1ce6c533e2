"""The generation settings of a fine-tuned transformers model, which validation, `harness predict` and exports share.

Settings that the model has inherited from the published model are dropped where they would contradict the fine-tuning.
For example, a model that was published for summaries may have `min_length=56`, and then be tuned to give short answers.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.errors import Refusal
from harness.pretrained import hub

# These settings forbid or favour some outputs. They were chosen for the published model's task, so their inherited
# values are dropped. Settings that say how to search or sample are not listed here, and are kept.
_CONSTRAINTS = (
    *("min_length", "min_new_tokens", "max_length", "max_new_tokens", "length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "repetition_penalty", "encoder_repetition_penalty"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "exponential_decay_length_penalty"),
)
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")  # These apply only with `do_sample`.


def default_length(preparation: Mapping[str, Any]) -> int:
    """Return the most tokens to generate for data with this `preparation`, if `task.generate` gives no limit."""
    return preparation.get("max_target_length", 128)


def overrides(
    settings: dict[str, Any], source: Path | None, preparation: Mapping[str, Any], given: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the generation settings to replace in a fine-tuned model. A value of None removes that setting.

    Args:
        settings: The model's generation config. A value that differs from the published one was set by the user, and is
            kept.
        source: The folder of the published model. If it is None, every setting counts as the user's.
        preparation: The dataset's record of how its samples were made. It has facts about the texts that the model was
            trained to produce, such as `max_target_length`, `stop_tokens` and `language`.
        given: `task.generate`, if it is set. Decoding is then greedy, unless `given` asks for sampling or beams.
    """
    inherited = hub.config_in(source) | hub.config_in(source, "generation_config.json") if source else {}
    # A speech model, such as Whisper, still needs its lists of suppressed tokens after fine-tuning.
    is_speech = "target_symbols" in preparation or "tokenizer" not in preparation
    keys = [key for key in _CONSTRAINTS if not (is_speech and "suppress" in key)]
    if preparation.get("first_target_token") not in (None, settings.get("forced_bos_token_id")):
        keys.append("forced_bos_token_id")
    changed: dict[str, Any] = {key: None for key in keys if key in settings and settings[key] == inherited.get(key)}
    if (limit := preparation.get("max_target_length")) and (settings | changed).get("max_new_tokens") is None:
        changed["max_new_tokens"] = limit
    ends = as_list(settings.get("eos_token_id"))
    if more := [token for token in preparation.get("stop_tokens", []) if token not in ends]:
        changed["eos_token_id"] = ends + more
    if settings.get("suppress_tokens") and (symbols := preparation.get("target_symbols")):
        changed["suppress_tokens"] = [token for token in settings["suppress_tokens"] if token not in symbols]
    if language := preparation.get("language"):
        changed |= {"language": language, "task": "transcribe", "forced_decoder_ids": None}
    if given is not None:
        changed |= {"do_sample": False, "num_beams": 1, "max_new_tokens": default_length(preparation)} | dict(given)
        unused = [] if changed["do_sample"] else list(SAMPLING)
        if changed["num_beams"] == 1:
            unused.append("early_stopping")
        changed |= {key: None for key in unused if key in settings}
    return changed


def apply(config: Any, source: Path | None, preparation: Mapping[str, Any], given: Mapping[str, Any] | None) -> None:
    """Change transformers' GenerationConfig `config` as `overrides` says for `source`, `preparation` and `given`."""
    defaults = type(config)()
    for key, value in overrides(config.to_diff_dict(), source, preparation, given).items():
        setattr(config, key, getattr(defaults, key, None) if value is None else value)


def folder_of(name: str | None) -> Path | None:
    """Return the local folder of the published model `name`, or None if it cannot be found."""
    try:
        folder = Path(hub.folder_of(name)) if name else None
    except Refusal:
        return None
    return folder if folder and folder.is_dir() else None


def as_list(tokens: Any) -> list[int]:
    """Return `tokens`, which is one token, several or None, as a list."""
    return [tokens] if isinstance(tokens, int) else list(tokens or ())

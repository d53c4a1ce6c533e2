"""`task.generate`: finding the prompts in a batch, and having a model complete them.

`training/generation.py` decides which copy of the model runs, and scores the texts.
"""

import copy
import inspect
import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from harness.config.parse import setting_value
from harness.data.loading.splits import LABEL_KEYS
from harness.errors import Refusal, first_line, suggest
from harness.models.sampling import sample
from harness.pretrained import generation as published
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import learned_positions, unwrap_peft
from harness.tasks.supervised import IGNORE, compute_logits, unpack
from harness.tasks.text_metrics import TextMetrics

_USUAL_METRICS = ("exact_match", "rouge", "bleu", "wer")
_NUMBERS: dict[str, tuple[type, dict[str, float]]] = {
    "max_new_tokens": (int, {"least": 1}),
    "num_beams": (int, {"least": 1}),
    "top_k": (int, {"least": 0}),
    "top_p": (float, {"least": 0, "most": 1}),
    "temperature": (float, {"above": 0}),
}
_SET_BY_THE_HARNESS = ("num_return_sequences", "return_dict_in_generate", "synced_gpus", "max_length", "max_time")
_NEED_A_TOKENIZER = ("stop_strings", "token_healing")  # A generation config cannot hold a tokenizer.


class Prompts(NamedTuple):
    """A batch to generate from."""

    inputs: dict[str, Tensor]  # the model's keyword arguments, padded on the left for a decoder-only model
    references: list[list[int]] | None  # the tokens that should be generated for each sample, if it has targets
    limits: list[int | None] | None = None  # the length of each sample's reference if it is plain text, and else None


class Generation:
    """How a task generates, and how its texts are scored.

    Args:
        settings: `task.generate`: arguments of the model's `generate`. Decoding is greedy unless they say otherwise.
        metrics: `task.text_metrics`, as `TextMetrics` takes it.

    Raises:
        Refusal: A setting or a metric is malformed.
    """

    def __init__(self, settings: Any, metrics: Any) -> None:
        if not isinstance(settings, Mapping):
            raise Refusal(f"task.generate is {settings!r}.", "Give it settings, as in task.generate.max_new_tokens=64.")
        self.settings = {key: value for key, value in settings.items() if value is not None}
        setting_value(bool, self.settings.get("do_sample", False), "task.generate.do_sample")
        for key, value in self.settings.items():
            if key in _SET_BY_THE_HARNESS:
                raise Refusal(
                    f"task.generate.{key} cannot be set.", "Each prompt gets one text, of up to max_new_tokens."
                )
            if key in _NEED_A_TOKENIZER:
                raise Refusal(
                    f"task.generate.{key} is not supported.", "List end tokens in task.generate.eos_token_id."
                )
            if key in _NUMBERS:
                self.settings[key] = setting_value(_NUMBERS[key][0], value, f"task.generate.{key}", **_NUMBERS[key][1])
            if key in published.SAMPLING and not self.is_random:
                raise Refusal(f"task.generate.{key} applies only to sampling.", "Add task.generate.do_sample=true.")
        self.metrics = TextMetrics(metrics)

    @classmethod
    def if_given(cls, settings: Any, metrics: Any) -> "Generation | None":
        """Return the Generation for a task's arguments `settings` and `metrics`, or None if `settings` is None.

        Refuses `metrics` without `settings`.
        """
        if settings is None and metrics is not None:
            raise Refusal("task.text_metrics is set, but nothing is generated.", "Set task.generate.max_new_tokens.")
        return None if settings is None else cls(settings, _USUAL_METRICS if metrics is None else metrics)

    @property
    def is_random(self) -> bool:
        """Whether the tokens are drawn at random."""
        return bool(self.settings.get("do_sample"))

    def check(self, model: nn.Module) -> None:
        """Refuse settings that `model` cannot generate with."""
        core = unwrap_peft(model)
        if is_transformers_model(core) and core.can_generate():
            known = {*vars(core.generation_config), *inspect.signature(core.generate).parameters}
        else:
            known = set(inspect.signature(sample).parameters)
        if unknown := sorted(self.settings.keys() - known):
            cause = f"{type(core).__name__} cannot generate with task.generate.{unknown[0]}."
            raise Refusal(cause, suggest(unknown[0], known))

    def complete(
        self, model: Any, prompts: Prompts, preparation: Mapping[str, Any], synced: bool
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Return the tokens that `model` generates for each of the `prompts`, and the references' tokens.

        Each generated text and each reference is cut before its first end token. A sample of plain text has been split
        into a prompt and a reference, and its generated text is also cut to the length of that reference. Otherwise the
        metrics would count the extra tokens as mistakes.

        Args:
            model: The model.
            prompts: The prompts, whose inputs are on the model's device.
            preparation: How the run's data was prepared, which gives the end tokens and the default length.
            synced: Whether all ranks must make the same number of forwards, because the model is sharded.
        """
        core, inputs = unwrap_peft(model), prompts.inputs
        settings = {"max_new_tokens": published.default_length(preparation)} | self.settings
        most, first_input = settings["max_new_tokens"], next(iter(inputs.values()))
        limits = [None if limit is None else min(limit, most) for limit in prompts.limits or [None] * len(first_input)]
        lengths = [most if limit is None else limit for limit in limits]
        longest = torch.tensor(max(1, *lengths), device=first_input.device)
        if synced:
            dist.all_reduce(longest, dist.ReduceOp.MAX)
        settings["max_new_tokens"] = int(longest)
        if is_transformers_model(core) and core.can_generate():
            output, ends = _by_transformers(core, inputs, settings, preparation, synced)
        else:
            settings.setdefault("eos_token_id", preparation.get("stop_tokens"))
            is_built_in = type(core).__module__ == "harness.models.gpt"
            generate = core.generate if is_built_in else partial(sample, partial(_next_logits, model))
            output, ends = generate(**inputs, **settings, synced_gpus=synced), settings["eos_token_id"]
        if getattr(getattr(core, "config", None), "is_encoder_decoder", False):
            start = core.generation_config.decoder_start_token_id
            rows = [row[1:] if row[:1] == [start] else row for row in output.tolist()]
        else:
            rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        stops = set(published.as_list(ends))

        def cut(sequences: list[list[int]]) -> list[list[int]]:
            shortened = (tokens[:limit] for tokens, limit in zip(sequences, limits, strict=False))
            return [list(itertools.takewhile(lambda token: token not in stops, tokens)) for tokens in shortened]

        return cut(rows), cut(prompts.references or [])


def _by_transformers(
    model: Any, inputs: dict[str, Tensor], settings: dict[str, Any], preparation: Mapping[str, Any], synced: bool
) -> tuple[Tensor, Any]:
    """Generate with the generation config that the exported model would have. Return the output and the end tokens."""
    config = copy.deepcopy(model.generation_config)
    of_config = {key: value for key, value in settings.items() if hasattr(config, key)}
    arguments = {key: value for key, value in settings.items() if key not in of_config}
    published.apply(config, published.folder_of(model.name_or_path), preparation, of_config)
    if not model.config.is_encoder_decoder and (limit := learned_positions(model)):
        longest = int(inputs["attention_mask"].sum(1).max())
        if longest + config.max_new_tokens > limit + 1:  # The last new token is never fed to the model.
            raise Refusal(
                f"a prompt of {longest} tokens and {config.max_new_tokens} new ones exceed {limit} positions.",
                "Lower task.generate.max_new_tokens, or shorten the prompts.",
            )
    if config.pad_token_id is None:
        config.pad_token_id = next(iter(published.as_list(config.eos_token_id)), 0)
    with mock.patch.object(model, "generation_config", config):
        try:
            return model.generate(**inputs, **arguments, synced_gpus=synced), config.eos_token_id
        except ValueError as error:
            raise Refusal(f"transformers cannot generate: {first_line(error)}", "Check task.generate.") from None


def _next_logits(model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
    """Return the next token's logits from a model that has no cache and takes no mask.

    `tokens` are padded on the left, as `mask` shows. The padding is moved to the right, where a causal model never
    attends to it.
    """
    lengths, columns = mask.sum(1), torch.arange(tokens.shape[1], device=tokens.device)
    shifted = tokens.gather(1, (columns - lengths[:, None]) % len(columns))
    return compute_logits(model, shifted)[torch.arange(len(tokens), device=tokens.device), lengths - 1]


def decoder_prompts(batch: Any, has_replies: bool) -> Prompts:
    """Return the prompts in a causal language model's `batch`.

    If a sample has targets, the last stretch of consecutive targets is the reference, and all earlier tokens are the
    prompt. In a conversation, that stretch is the last reply.

    Plain text has a target at every position, so its first half becomes the prompt, and the rest the reference. If
    `has_replies` is true, the samples are conversations, and are never halved. Should such a sample have a target at
    every position, only its first token is the prompt.
    """
    has_label_key = isinstance(batch, Mapping) and any(key in batch for key in LABEL_KEYS)
    has_targets = has_label_key or isinstance(batch, tuple | list)
    inputs, targets = unpack(batch) if has_targets else (batch, None)
    tokens = inputs["input_ids"] if isinstance(inputs, Mapping) else inputs
    masks = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    rows, references, limits = [], [], []
    for number, row in enumerate(tokens):
        end, limit = len(row), None
        if targets is not None:
            start, stop = _last_run(targets[number])
            if start == 0 and not has_replies:
                start = max(0, stop - 1) // 2
                limit = stop - start
            end = start + 1  # The target at `start` follows the input at `start`.
            references.append(targets[number, start:stop].tolist())
        limits.append(limit)
        rows.append(row[:end] if masks is None else row[:end][masks[number, :end].bool()])
    padded = {"input_ids": rows, "attention_mask": list(map(torch.ones_like, rows))}
    padded_inputs = {key: pad_sequence(value, True, padding_side="left") for key, value in padded.items()}
    # A repetition penalty ignores the mask. So each row is padded with its own first token, which is penalised anyway.
    ids, mask = padded_inputs["input_ids"], padded_inputs["attention_mask"]
    padded_inputs["input_ids"] = ids.where(mask.bool(), ids.gather(1, mask.argmax(1, keepdim=True)))
    return Prompts(padded_inputs, references if has_targets else None, limits)


def _last_run(targets: Tensor) -> tuple[int, int]:
    """Return the start and the stop of the last stretch of `targets` that are not -100, or (0, 0) if all are -100."""
    positions = (targets != IGNORE).nonzero()[:, 0].tolist() or [-1]
    start = positions.pop()
    stop = start + 1
    while positions and positions[-1] == start - 1:
        start = positions.pop()
    return max(0, start), stop

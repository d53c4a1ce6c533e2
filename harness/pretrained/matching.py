"""Pairing a model's tensors with those of a weights file, whatever prefixes wrappers have left in the file's keys.

In this module, the model's tensors have *names*, and the file's tensors have *keys*.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.config.parse import matches
from harness.errors import Refusal, listing

# What torch.compile, FSDP and activation checkpointing insert into keys.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # of LayerNorm's parameters in early BERT files

Shapes = Mapping[str, Sequence[int]]


@dataclass
class Match:
    """How a file's tensors fit a model's.

    Attributes:
        keys: For each name that fits, its keys in the file. A tied tensor may have several.
        missing: The names that the file lacks.
        misshapen: The names that the file has in another shape, each with a text that gives both shapes.
        unexpected: The file's tensors that the model lacks.
    """

    keys: dict[str, list[str]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)

    def require(self, subject: str, cure: str, may_lack: Sequence[str] = (), may_have: Sequence[str] = ()) -> None:
        """Raise a Refusal that lists whatever does not fit, unless the patterns allow it.

        Args:
            subject: The start of the message, which goes on with "does not fit the model".
            cure: The advice in the message.
            may_lack: Patterns for the names that may be missing, or of another shape.
            may_have: Patterns for the tensors that may be unexpected.
        """
        problems = {
            "missing from it": [name for name in self.missing if not matches(name, [*may_lack])],
            "of another shape": [text for name, text in self.misshapen.items() if not matches(name, [*may_lack])],
            "not in the model": [name for name in self.unexpected if not matches(name, [*may_have])],
        }
        lines = [f"  {kind} ({len(names)}): {listing(names)}" for kind, names in problems.items() if names]
        if lines:
            raise Refusal("\n".join([f"{subject} does not fit the model.", *lines]), cure)


def pair(wanted: Shapes, aliases: Mapping[str, str], stored: Shapes, keys: Mapping[str, str]) -> Match:
    """Compare a file's tensors with a model's.

    Args:
        wanted: The model's shapes, by name. A tied tensor appears under its first name only.
        aliases: Maps each further name of a tied tensor to that tensor's first name.
        stored: The file's shapes, by key.
        keys: Maps the name that each of the file's tensors would have in the model to its key in the file, as in
            `{"head.weight": "module.head.weight"}`.
    """
    match = Match()
    found = defaultdict(list)
    for name, key in keys.items():
        if (first := aliases.get(name, name)) in wanted:
            found[first].append(key)
        else:
            match.unexpected.append(name)
    for name, shape in wanted.items():
        if name not in found:
            match.missing.append(name)
        elif wrong := [key for key in found[name] if tuple(stored[key]) != tuple(shape)]:
            match.misshapen[name] = f"{name} (file {list(stored[wrong[0]])}, model {list(shape)})"
        else:
            match.keys[name] = found[name]
    return match


def match_prefixes(keys: Sequence[str], names: set[str], body: str = "", is_dcp: bool = False) -> dict[str, str]:
    """Find the one change of prefix that turns the most `keys` into `names`, and apply it to all keys.

    For example, a file that was saved from DistributedDataParallel needs `module.` stripped from its keys.

    Args:
        keys: The file's keys.
        names: The model's names.
        body: The attribute under which a transformers model keeps its body. A file may have that prefix or lack it.
        is_dcp: Whether the file is a distributed checkpoint. Such a file may hold the model under any prefix. Its keys
            with other prefixes belong to other state, and are left out of the result.

    Returns:
        A dict from the name that each of the file's tensors would have in the model to its key in the file, such as
        `{"head.weight": "module.head.weight"}`.
    """
    cleaned = {key if key in names else _cleaned(key): key for key in keys}
    # Score each pair of a prefix to strip and a prefix to add. The empty pair gets a head start, so that it wins ties.
    scores: dict[tuple[str, str], float] = defaultdict(float, {("", ""): 0.5})
    for key in cleaned:
        parts = key.split(".")
        for cut in range(min(len(parts), 4)):
            if not (is_dcp or set(parts[:cut]) <= {"module", "model", body}):
                continue
            strip = "".join(part + "." for part in parts[:cut])
            for add in {"", f"{body}." if body else ""}:
                if add + key.removeprefix(strip) in names:
                    scores[strip, add] += 1.001 if is_dcp and "model" in parts[:cut] else 1  # `model.` beats `ema.`
    strip, add = max(scores, key=scores.__getitem__)
    renamed = {}
    for name, key in cleaned.items():
        if name.startswith(strip):
            renamed[add + name.removeprefix(strip)] = key
        elif not is_dcp:
            renamed[name] = key
    return renamed


def _cleaned(key: str) -> str:
    """Return the key without the parts that wrappers insert, and with today's names for LayerNorm's parameters."""
    stem, dot, last = _WRAPPERS.sub("", key).rpartition(".")
    return stem + dot + (_OLD_NAMES.get(last, last) if "LayerNorm" in stem else last)

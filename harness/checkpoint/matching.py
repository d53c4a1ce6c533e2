"""Pairing a model's tensors with those of a weights file, whatever wrappers left in their names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from harness.config.parse import matches
from harness.errors import Refusal, listing

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # early BERT files

Shapes = Mapping[str, Sequence[int]]


@dataclass
class Match:
    """How a file's tensors fit a model's."""

    keys: dict[str, list[str]] = field(default_factory=dict)  # each tensor's keys in the file; tied ones have several
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)

    def require(self, where: str, allow_missing: list[str], allow_unexpected: list[str], cure: str) -> None:
        """Refuse, with the names, whatever does not fit and is not allowed by the patterns."""
        problems = {
            "missing from it": [name for name in self.missing if not matches(name, allow_missing)],
            "of another shape": [text for name, text in self.misshapen.items() if not matches(name, allow_missing)],
            "not in the model": [name for name in self.unexpected if not matches(name, allow_unexpected)],
        }
        lines = [f"  {kind} ({len(names)}): {listing(names)}" for kind, names in problems.items() if names]
        if lines:
            raise Refusal("\n".join([f"{where} does not fit the model.", *lines]), cure)


def pair(wanted: Shapes, aliases: Mapping[str, str], stored: Shapes, keys: Mapping[str, str]) -> Match:
    """`keys` gives the file's key for each name, as the model would spell it."""
    match = Match()
    found: dict[str, list[str]] = {}
    for name, key in keys.items():
        own = aliases.get(name, name)
        if own in wanted:
            found.setdefault(own, []).append(key)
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


def respell(file_keys: Sequence[str], names: set[str], base: str, mixed: bool) -> dict[str, str]:
    """Map the model's spelling of each key to the key.

    `base` is the attribute under which a transformers model keeps its body, which files may have or lack. A `mixed`
    file (DCP) holds other state beside the model's, under prefixes of its own.
    """

    def modern(key: str) -> str:
        stem, dot, last = key.rpartition(".")
        return stem + dot + _OLD_NAMES[last] if last in _OLD_NAMES and "LayerNorm" in stem else key

    cleaned = {modern(_WRAPPERS.sub("", key)): key for key in file_keys}
    # Each key votes for every way to strip a prefix and add one that turns it into a name of the model.
    votes: dict[tuple[str, str], float] = defaultdict(float, {("", ""): 0.5})  # a tie goes to the names as they are
    for key in cleaned:
        parts = key.split(".")
        for cut in range(min(len(parts), 4)):
            if mixed or set(parts[:cut]) <= {"module", "model", base}:
                strip, rest = "".join(part + "." for part in parts[:cut]), ".".join(parts[cut:])
                for add in {"", base and base + "."}:
                    if add + rest in names:  # of equal fits, as `ema.` and `model.` are, the model's own wins
                        votes[strip, add] += 1.001 if mixed and "model" in parts[:cut] else 1
    strip, add = max(votes, key=votes.__getitem__)
    spelt = {}
    for name, key in cleaned.items():
        if name.startswith(strip):
            spelt[add + name.removeprefix(strip)] = key
        elif not mixed:
            spelt[name] = key
    return spelt

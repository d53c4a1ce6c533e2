"""Choices on the command line that Hydra passes over: `model=cnn` comes before a file that sets `model._target_`."""

from collections.abc import Collection, Iterator

from harness.cli import layers as config_layers
from harness.cli.layers import Layer
from harness.config.parse import flatten
from harness.errors import Refusal

# By group, the keys that say which one it is.
_IDENTITIES = {
    **dict.fromkeys(("model", "task", "optimizer"), ("_target_",)),
    **dict.fromkeys(("engine", "precision"), ("name",)),
    "scheduler": ("_target_", "name"),
    "data": ("train._target_",),
}


def notes(layers: list[Layer], overrides: list[str], swept: Collection[str]) -> Iterator[str]:
    """One for each such choice. A sweep over it is refused, as it would rank things that never ran."""
    typed = dict(it.lstrip("+").partition("=")[::2] for it in overrides)
    for group in (it for it in _IDENTITIES if it in typed):
        own = config_layers.at(layers, group)
        chosen = next((place for place, it in enumerate(own) if it.name == f"{group}/{typed[group]}"), None)
        if chosen is None:
            continue
        for key in _IDENTITIES[group]:
            setting = [(place, value) for place, it in enumerate(own) if (value := flatten(it.values).get(key))]
            meant = next((value for place, value in reversed(setting) if place <= chosen), None)
            place, value = setting[-1] if setting else (chosen, meant)
            if value != meant and own[place].name:
                cause = f"{group}={typed[group]} is OVERRULED: {own[place].name}.yaml sets {group}.{key} to {value}"
                cure = f"Move that file's `{group}` to {group}/NAME.yaml, and choose it in the file's `defaults`"
                if group in swept:
                    raise Refusal(f"{cause}, in every job of the sweep.", f"{cure}.")
                yield f"{cause}. {cure}"
                break

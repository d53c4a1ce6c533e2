"""Refuses a choice on the command line that Hydra would silently overrule.

Hydra merges a choice such as `model=cnn` before the primary config and the experiment. If one of those files sets
`model._target_`, the job would train a different model from the one that the command names.
"""

from hydra.core.override_parser.overrides_parser import OverridesParser

from harness.cli.layers import ConfigLayer, last_setting, layers_at
from harness.errors import Refusal

# For each config group, the keys that show which choice is in effect. For example, `model._target_` shows which model
# is built, and `engine.name` shows which engine runs.
_IDENTITIES = {
    **dict.fromkeys(("model", "task", "optimizer"), ("_target_",)),
    **dict.fromkeys(("engine", "precision"), ("name",)),
    "scheduler": ("_target_", "name"),
    "data": ("train._target_",),
}


def require_not_overruled(layers: list[ConfigLayer], overrides: list[str]) -> None:
    """Refuse a choice in `overrides`, such as `model=cnn`, if a later config file replaces what was chosen.

    `layers` hold what each config file sets, in Hydra's order of merging.
    """
    choices = {item.key_or_group: item.value() for item in OverridesParser.create().parse_overrides(overrides)}
    for group, keys in _IDENTITIES.items():
        group_layers = layers_at(layers, group)
        names = [layer.name for layer in group_layers]
        chosen = f"{group}/{choices.get(group)}"
        if chosen not in names:
            continue
        for key in keys:
            meant, _ = last_setting(group_layers[: names.index(chosen) + 1], key)
            value, file = last_setting(group_layers, key)
            if value != meant and file:
                raise Refusal(
                    f"{group}={choices[group]} is overruled: {file}.yaml sets {group}.{key} to {value}.",
                    f"Move that file's `{group}` to {group}/NAME.yaml, and choose it in the file's `defaults`.",
                )

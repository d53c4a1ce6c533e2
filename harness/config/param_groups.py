"""Validates the items of `param_groups`, and turns them into the rules that `optim.groups` applies to a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.config.parse import setting_value
from harness.errors import Refusal, suggest

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "sgd": "torch.optim.SGD",
    "muon": "harness.optim.muon.Muon",
    "sam": "harness.optim.sam.SAM",
    "adafactor": "torch.optim.Adafactor",
    "lamb": "timm.optim.Lamb",
    "lars": "timm.optim.Lars",
}
# The keys of an item that the harness reads itself. All other keys are passed to the optimizer.
RULE_KEYS = ("match", "name", "lr_scale", "optimizer", "start_step")


@dataclass(frozen=True, eq=False)
class ParamGroupRule:
    """One validated item of `param_groups`.

    Attributes:
        key: The item's dotted key, such as `param_groups.0`, for messages.
        match: Names or patterns of the modules and parameters that the rule applies to.
        name: The group's label in the logs.
        lr_scale: The factor on the group's learning rate.
        start_step: The first step that trains the group.
        optimizer: A section with a `_target_`, or a callable that builds an optimizer. None means the run's main
            optimizer.
        settings: The optimizer's settings for this group, such as `lr`.
    """

    key: str
    match: list[str]
    name: str
    lr_scale: float
    start_step: int
    optimizer: Any
    settings: dict[str, Any]


def resolve_optimizer_name(optimizer: Any, key: str) -> Any:
    """If `optimizer` is a name such as `sgd`, return a section with its `_target_`. Return other values unchanged.

    Raises:
        Refusal: No optimizer has that name. The message refers to the setting by its dotted `key`.
    """
    if not isinstance(optimizer, str):
        return optimizer
    if optimizer not in _OPTIMIZERS:
        raise Refusal(f"{key} is {optimizer}, but there is no such optimizer.", suggest(optimizer, _OPTIMIZERS))
    return {"_target_": _OPTIMIZERS[optimizer]}


def read_rules(items: list[Any]) -> list[ParamGroupRule]:
    """Return a rule for each of the `items` of `param_groups`.

    Raises:
        Refusal: An item is malformed. Whether it fits the model and the optimizer is checked later.
    """
    return [_read_rule(item, f"param_groups.{number}") for number, item in enumerate(items)]


def _read_rule(item: Any, key: str) -> ParamGroupRule:
    if not isinstance(item, Mapping) or item.get("match") in (None, "", [], ()) or "params" in item:
        raise Refusal(f"{key} does not name its parameters.", "Write each item like {match: head, lr: 0.01}.")
    match = setting_value(list[str], item["match"], f"{key}.match")
    settings = {name: value for name, value in item.items() if name not in RULE_KEYS}
    for name in ("lr", "weight_decay"):
        if settings.pop(name, None) is not None:  # Null means the optimizer's own value.
            settings[name] = setting_value(float, item[name], f"{key}.{name}", least=0)
    optimizer = resolve_optimizer_name(item.get("optimizer"), f"{key}.optimizer")
    if not (optimizer is None or callable(optimizer) or (isinstance(optimizer, Mapping) and "_target_" in optimizer)):
        raise Refusal(f"{key}.optimizer names no optimizer.", "Give a name such as sgd, or a section with a _target_.")
    return ParamGroupRule(
        key=key,
        match=match,
        name=setting_value(str, item.get("name", match[0]), f"{key}.name"),
        lr_scale=setting_value(float, item.get("lr_scale", 1.0), f"{key}.lr_scale", least=0),
        start_step=setting_value(int, item.get("start_step", 1), f"{key}.start_step", least=0),
        optimizer=optimizer,
        settings=settings,
    )

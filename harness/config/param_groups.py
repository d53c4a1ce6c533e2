"""The items of `param_groups`, checked. Does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.config.parse import setting_value
from harness.errors import Refusal, suggest

OPTIMIZERS = {
    "adamw": "torch.optim.AdamW",
    "sgd": "torch.optim.SGD",
    "muon": "harness.optim.muon.Muon",
    "adafactor": "torch.optim.Adafactor",
    "lamb": "timm.optim.Lamb",
    "lars": "timm.optim.Lars",
}
OWN_KEYS = ("match", "name", "lr_scale", "optimizer", "start_step")


@dataclass(frozen=True, eq=False)
class Rule:
    """One item of `param_groups`."""

    key: str  # its place in the config, for messages
    match: list[str]
    name: str
    lr_scale: float
    start_step: int
    optimizer: Any  # a spec or a function; None for the run's own
    settings: dict[str, Any]  # the optimizer's arguments, `lr` among them


def by_name(optimizer: Any, key: str) -> Any:
    """The spec of an optimizer that is given by its name. Anything else is returned as it is."""
    if isinstance(optimizer, str) and optimizer not in OPTIMIZERS:
        raise Refusal(f"{key} is {optimizer}, but there is no such optimizer.", suggest(optimizer, OPTIMIZERS))
    return {"_target_": OPTIMIZERS[optimizer]} if isinstance(optimizer, str) else optimizer


def read_rules(items: list[Any]) -> list[Rule]:
    """Refuse what is wrong without a look at the model or the optimizer."""
    return [_read(item, f"param_groups.{number}") for number, item in enumerate(items)]


def _read(item: Any, key: str) -> Rule:
    if not isinstance(item, Mapping) or item.get("match") in (None, "", [], ()) or "params" in item:
        raise Refusal(f"{key} does not name its parameters.", "Write each item like {match: head, lr: 0.01}.")
    match = setting_value(list[str], item["match"], f"{key}.match")
    settings = {name: value for name, value in item.items() if name not in OWN_KEYS}
    for name in ("lr", "weight_decay"):
        if settings.pop(name, None) is not None:
            settings[name] = setting_value(float, item[name], f"{key}.{name}", least=0)
    optimizer = by_name(item.get("optimizer"), f"{key}.optimizer")
    if not (optimizer is None or callable(optimizer) or (isinstance(optimizer, Mapping) and "_target_" in optimizer)):
        raise Refusal(f"{key}.optimizer names no optimizer.", "Give a name such as sgd, or a section with a _target_.")
    return Rule(
        key=key,
        match=match,
        name=setting_value(str, item.get("name", match[0]), f"{key}.name"),
        lr_scale=setting_value(float, item.get("lr_scale", 1.0), f"{key}.lr_scale", least=0),
        start_step=setting_value(int, item.get("start_step", 1), f"{key}.start_step", least=0),
        optimizer=optimizer,
        settings=settings,
    )

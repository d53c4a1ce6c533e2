"""Calling the user's function that makes an optimizer, and checking what it returns."""

import contextlib
import inspect
from typing import Any

from torch import Tensor

from harness.config.param_groups import OWN_KEYS
from harness.errors import Refusal, first_line, suggest
from harness.optim.groups import Group, OptimizerPlan
from harness.optim.packing import is_optimizer


class Builder:
    """Builds a plan's optimizer over `parameters`, which are by name. It may be asked to more than once."""

    def __init__(self, plan: OptimizerPlan, parameters: dict[str, Any]) -> None:
        self._plan, self._parameters = plan, parameters
        self._rates: dict[Group, float] = {}  # that the optimizer gives a group if it is told none
        self._has_names = True
        self.given: dict[Group, dict[str, Any]] = {}  # what the last call passed

    def build(self) -> Any:
        """The optimizer. To scale a rate that only the user's function knows, that is called once more, first."""
        groups = [it for it in self._plan.groups if it.is_always_given or self._members(it)]
        if unknown := [it for it in groups if it.scale != 1 and "lr" not in it.settings and it not in self._rates]:
            holders = self.holders(self._call(groups))
            for group in unknown:
                holder = next((holders[name] for name in self._members(group) if name in holders), {"lr": 0.0})
                self._rates[group] = _rate_to_scale(holder)
        optimizer = self._call(groups)
        self._check(optimizer)
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for holder in (it for it in optimizer.param_groups if "param_names" in it):  # its function may have moved some
            holder["param_names"] = [names.get(id(parameter), "") for parameter in holder["params"]]
        return optimizer

    def kept_the_groups(self, optimizer: Any) -> bool:
        """Whether it has just the groups that it was given, with their parameters."""
        own = [[id(it) for it in holder["params"]] for holder in optimizer.param_groups]
        return own == self._given_ids and all(map(self.is_given, optimizer.param_groups))

    def is_given(self, holder: dict[str, Any]) -> bool:
        """Whether one of the optimizer's groups is a dict that it was given, and not one of its own making."""
        return any(holder is it for it in self.given.values())

    def extend(self, optimizer: Any, group: Group) -> bool:
        """Put a group's new parameters in an optimizer that `kept_the_groups`. Returns whether the group is new."""
        names = self._members(group)
        if group in self.given:
            self.given[group].update(self._content(names))
            return False
        optimizer.add_param_group(self.given.setdefault(group, group.settings | self._content(names)))
        if group.scale != 1:
            self.given[group]["lr"] = _rate_to_scale(self.given[group]) * group.scale
        return True

    def holders(self, optimizer: Any) -> dict[str, dict[str, Any]]:
        """The optimizer's group that holds each parameter."""
        found = {id(parameter): holder for holder in optimizer.param_groups for parameter in holder["params"]}
        return {name: found[id(it)] for name, it in self._parameters.items() if id(it) in found}

    def _members(self, group: Group) -> list[str]:
        return [param.name for param in group.params if param.name in self._parameters]

    def _content(self, names: list[str]) -> dict[str, Any]:
        return {"params": [self._parameters[name] for name in names]} | (
            {"param_names": names} if self._has_names else {}
        )

    def _settings(self, group: Group) -> dict[str, Any]:
        rate = group.settings.get("lr", self._rates.get(group))
        return group.settings | ({} if rate is None else {"lr": rate * group.scale})

    def _call(self, groups: list[Group]) -> Any:
        self.given = {group: self._content(self._members(group)) | self._settings(group) for group in groups}
        self._given_ids = [[id(it) for it in holder["params"]] for holder in self.given.values()]
        try:
            optimizer = self._plan.factory(list(self.given.values()))
        except (TypeError, ValueError, RuntimeError, AssertionError, KeyError) as error:
            if self._has_names and "with/without names" in str(error):  # it adds a group of its own, with none
                self._has_names = False
                return self._call(groups)
            raise Refusal(f"the optimizer's settings do not work: {first_line(error)}") from None
        if not is_optimizer(optimizer):
            raise Refusal(
                f"the optimizer's function returned a {type(optimizer).__name__}.",
                "Return one optimizer. Pass a scheduler as scheduler=..., and a second optimizer in param_groups.",
            )
        return optimizer

    def _check(self, optimizer: Any) -> None:
        name, holders = type(optimizer).__name__, self.holders(optimizer)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise Refusal(
                f"{name} needs a closure that runs the model again, and a step runs it once.", "Use another optimizer."
            )
        for group, given in self.given.items():
            asked = {key: self._settings(group)[key] for key in (group.rule.settings if group.rule else ())}
            asked |= {"lr": self._settings(group)["lr"]} if group.scale != 1 else {}
            source = group.rule.key if group.rule else "trainer.layer_decay"
            for holder in (holders[it] for it in self._members(group) if it in holders and holders[it] is not given):
                if lost := [key for key, value in asked.items() if holder.get(key) != value]:
                    raise Refusal(
                        f"the optimizer's function makes groups of its own, without the {lost[0]} that {source} sets.",
                        "Keep the settings of the groups that it is given, or set them in one place only.",
                    )
            for key in (it for it in asked if it in given and not self._is_read(optimizer, it)):
                hint = suggest(key, [*getattr(optimizer, "defaults", ()), *OWN_KEYS])
                raise Refusal(f"{source}.{key} is not a setting of {name}.", hint)

    def _is_read(self, optimizer: Any, key: str) -> bool:
        """Some optimizers read keys of a group for which they have no default. Their code names those."""
        if key in getattr(optimizer, "defaults", ()):
            return True
        codes: list[Any] = [*type(optimizer).__mro__[:-1], self._plan.factory]
        for code in codes:
            with contextlib.suppress(OSError, TypeError):
                if any(quote + key + quote in inspect.getsource(code) for quote in "'\""):
                    return True
        return False


def _rate_to_scale(holder: dict[str, Any]) -> float:
    rate = holder.get("initial_lr", holder.get("lr"))
    if not isinstance(rate, int | float | Tensor):
        raise Refusal(
            "the optimizer has no learning rate for lr_scale or trainer.layer_decay to scale.", "Set optimizer.lr."
        )
    return float(rate)

"""Calls the user's optimizer factory with parameter groups, and checks the optimizer that it returns.

A factory may be any function. It may regroup the parameters or drop settings, so the result is compared with what the
config asked for. In this module a `spec` is a planned group, of type `ParamGroupSpec`, and a `group` is a dict in
`optimizer.param_groups`.
"""

import contextlib
import inspect
from typing import Any

from torch import Tensor

from harness.config.param_groups import RULE_KEYS
from harness.errors import Refusal, first_line, suggest
from harness.optim.groups import OptimizerPlan, ParamGroupSpec, class_of
from harness.optim.packing import is_optimizer


class OptimizerBuilder:
    """Builds the optimizer that `plan` describes. `parameters` has the tensors to be updated, by name."""

    def __init__(self, plan: OptimizerPlan, parameters: dict[str, Any]) -> None:
        self._plan, self._parameters = plan, parameters
        self._default_lrs: dict[ParamGroupSpec, float] = {}  # the rate that the factory gives a group with no `lr`
        self._passes_names = True  # whether groups are passed with `param_names`
        self._passed: dict[ParamGroupSpec, dict[str, Any]] = {}  # the groups of the latest call of the factory

    def build(self) -> Any:
        """Return a new optimizer.

        `lr_scale` and layer decay multiply a group's learning rate. If the group has no `lr` of its own, only the
        factory knows which rate to multiply. The factory is then called twice: the first optimizer is built only to
        read that rate from it.

        Raises:
            Refusal: The factory fails, returns no usable optimizer, or ignores a setting of `param_groups`.
        """
        specs = [spec for spec in self._plan.groups if spec.is_always_passed or self._names_in(spec)]
        if unknown := [spec for spec in specs if spec.scale != 1 and "lr" not in self._settings(spec)]:
            groups = self.groups_by_name(self._call_factory(specs))
            for spec in unknown:
                group = next((groups[name] for name in self._names_in(spec) if name in groups), {"lr": 0.0})
                self._default_lrs[spec] = _lr_to_scale(group)
        optimizer = self._call_factory(specs)
        self._check(optimizer)
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for group in optimizer.param_groups:
            if "param_names" in group:  # The factory may have moved parameters without moving their names.
                group["param_names"] = [names.get(id(parameter), "") for parameter in group["params"]]
        return optimizer

    def can_extend(self, optimizer: Any) -> bool:
        """Return whether `extend` would give `optimizer` the groups that a new call of the factory would give it.

        The optimizer must use the very group dicts that the factory was given, with the same parameters. The factory
        must also be a class, since a function may treat the new parameters in a way of its own. The exception is a
        function that also builds a scheduler, since that scheduler would start again.
        """
        has_own_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
        is_class = isinstance(class_of(self._plan.factory), type)
        return (is_class or has_own_scheduler) and _identities(optimizer.param_groups) == self._passed_identities

    def extend(self, optimizer: Any, spec: ParamGroupSpec) -> bool:
        """Add the newly unfrozen parameters of `spec` to `optimizer`, and return whether a group was added.

        If the optimizer already has a group for `spec`, the parameters join that group. Call this only if
        `can_extend` was true when the optimizer was built.
        """
        if spec in self._passed:
            self._passed[spec].update(self._members(spec))
            return False
        group = self._passed[spec] = spec.settings | self._members(spec)
        optimizer.add_param_group(group)
        if spec.scale != 1:
            group["lr"] = _lr_to_scale(group) * spec.scale
        return True

    def groups_by_name(self, optimizer: Any) -> dict[str, dict[str, Any]]:
        """Return the group of `optimizer` that holds each parameter, by name. A parameter in no group is left out."""
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        return {name: groups[id(parameter)] for name, parameter in self._parameters.items() if id(parameter) in groups}

    def _names_in(self, spec: ParamGroupSpec) -> list[str]:
        return [param.name for param in spec.params if param.name in self._parameters]

    def _members(self, spec: ParamGroupSpec) -> dict[str, Any]:
        """Return the `params` and `param_names` entries of the group that `spec` describes."""
        names = self._names_in(spec)
        members = {"params": [self._parameters[name] for name in names]}
        return members | {"param_names": names} if self._passes_names else members

    def _settings(self, spec: ParamGroupSpec) -> dict[str, Any]:
        """Return a group's settings. If the group's learning rate is known, it is multiplied by `spec.scale`."""
        lr = spec.settings.get("lr", self._default_lrs.get(spec))
        return spec.settings if lr is None else spec.settings | {"lr": lr * spec.scale}

    def _call_factory(self, specs: list[ParamGroupSpec]) -> Any:
        self._passed = {spec: self._members(spec) | self._settings(spec) for spec in specs}
        groups = list(self._passed.values())
        self._passed_identities = _identities(groups)
        try:
            optimizer = self._plan.factory(groups)
        except (TypeError, ValueError, RuntimeError, AssertionError, KeyError) as error:
            # torch refuses a mix of named and unnamed groups, which results if the factory adds a group of its own.
            if self._passes_names and "with/without names" in str(error):
                self._passes_names = False
                return self._call_factory(specs)
            raise Refusal(f"the optimizer's settings do not work: {first_line(error)}") from None
        if not is_optimizer(optimizer):
            raise Refusal(
                f"the optimizer's function returned a {type(optimizer).__name__}.",
                "Return one optimizer. Pass a scheduler as scheduler=..., and a second optimizer in param_groups.",
            )
        return optimizer

    def _check(self, optimizer: Any) -> None:
        """Refuse an optimizer that would silently ignore a setting of the config."""
        class_name, groups = type(optimizer).__name__, self.groups_by_name(optimizer)
        for spec, passed in self._passed.items():
            settings = self._settings(spec)
            requested = list(spec.rule.settings if spec.rule else ())
            if spec.scale != 1:
                requested.append("lr")
            source = spec.rule.key if spec.rule else "trainer.layer_decay"
            for name in self._names_in(spec):
                group = groups.get(name, passed)
                if group is not passed and (lost := [key for key in requested if group.get(key) != settings[key]]):
                    raise Refusal(
                        f"the optimizer's function makes groups of its own, without the {lost[0]} that {source} sets.",
                        "Have the function keep the settings of the groups that it is given, or remove the setting.",
                    )
            for key in requested:
                if key in passed and not self._reads_key(optimizer, key):
                    hint = suggest(key, [*getattr(optimizer, "defaults", ()), *RULE_KEYS])
                    raise Refusal(f"{source}.{key} is not a setting of {class_name}.", hint)

    def _reads_key(self, optimizer: Any, key: str) -> bool:
        """Return whether the optimizer or its factory appears to read `key` from a group.

        Some optimizers read keys that are not in their `defaults`. The source code of the optimizer's classes and of
        the factory is therefore searched for the key too.
        """
        if key in getattr(optimizer, "defaults", ()):
            return True
        definitions: list[Any] = [*type(optimizer).__mro__[:-1], self._plan.factory]
        for definition in definitions:
            with contextlib.suppress(OSError, TypeError):
                if any(quote + key + quote in inspect.getsource(definition) for quote in "'\""):
                    return True
        return False


def _identities(groups: list[dict[str, Any]]) -> list[list[int]]:
    """Return the `id` of each group, followed by the ids of its parameters."""
    return [[id(group), *map(id, group["params"])] for group in groups]


def _lr_to_scale(group: dict[str, Any]) -> float:
    lr = group.get("initial_lr", group.get("lr"))
    if not isinstance(lr, int | float | Tensor):
        raise Refusal(
            "the optimizer has no learning rate for lr_scale or trainer.layer_decay to scale.", "Set optimizer.lr."
        )
    return float(lr)

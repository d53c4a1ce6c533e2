"""Divides a model's parameters among optimizers and parameter groups, as the config says.

This module only plans: it reads names and shapes. `building.py` then builds the optimizers from the plans.

A *rule* is an item of the config's `param_groups` list. A task may define *phases*, which are several updates in one
step, as in a GAN. Parameters that belong to different phases get separate optimizers.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from harness.config import targets
from harness.config.param_groups import ParamGroupRule
from harness.config.parse import matches
from harness.config.schema import TrainerConfig
from harness.engines.layout import Layout, ParamInfo
from harness.engines.tree import model_of
from harness.errors import Refusal, listing
from harness.optim import layers, phases
from harness.optim.muon import Muon

OptimizerFactory = Callable[..., torch.optim.Optimizer]


@dataclass(eq=False)
class ParamGroupSpec:
    """A planned parameter group: parameters that have the same optimizer settings.

    Attributes:
        label: The name under which the learning rate is logged. Groups that differ only in weight decay have the same
            label.
        settings: The settings that override the optimizer's defaults.
        scale: The factor on the learning rate, from `lr_scale` and layer decay.
        rule: The item of `param_groups` that matched the parameters, if any did.
        params: The parameters, including frozen ones, which may be unfrozen later.
        is_always_passed: Whether the optimizer's factory gets this group even if it is empty.
    """

    label: str
    settings: dict[str, Any]
    scale: float = 1.0
    rule: ParamGroupRule | None = None
    params: list[ParamInfo] = field(default_factory=list)
    is_always_passed: bool = False

    @property
    def trainable(self) -> list[ParamInfo]:
        """The group's non-empty parameters that have required a gradient at any time in the run."""
        return [param for param in self.params if param.trainable and param.shape.numel()]


@dataclass(eq=False)
class OptimizerPlan:
    """An optimizer that is yet to be built.

    Attributes:
        factory: Builds the optimizer from a list of parameter groups.
        phases: The names of the task's phases in which the optimizer steps. It is empty if the task has no phases.
        groups: The optimizer's parameter groups.
    """

    factory: OptimizerFactory
    phases: tuple[str, ...] = ()
    groups: list[ParamGroupSpec] = field(default_factory=list)


class Grouping:
    """The assignment of each parameter of the model and the task to an optimizer and a group.

    Args:
        layout: Lists the parameters. The parameters of teacher models get no optimizer.
        optimizer: The run's main optimizer, as a `_target_` spec or a factory.
        rules: The items of `param_groups`.
        config: Gives `layer_decay` and `use_no_weight_decay`.
        in_fp32: Whether the run computes in fp32, in which case Muon orthogonalises in fp32 too.
        patterns: For each of the task's phases, the name patterns of the parameters that the phase updates. It is None
            or empty if the task has no phases.

    Attributes:
        phases: The updates that make up a step. A task without phases has a single update.
        plans: One plan for each distinct optimizer, the main one first.
        labels: The label of each parameter's group, by the parameter's name.
        notes: Messages for the user, mostly about settings that have no effect.

    Raises:
        Refusal: A pattern matches no parameter, or no parameter trains at step 1.
    """

    def __init__(
        self,
        layout: Layout,
        optimizer: Any,
        rules: list[ParamGroupRule],
        config: TrainerConfig,
        in_fp32: bool,
        patterns: Mapping[str, list[str]] | None = None,
    ) -> None:
        patterns = patterns or {}
        self.notes: list[str] = []
        self._layout, self._in_fp32 = layout, in_fp32
        self._model = model_of(layout.root.module)
        self._params = [param for param in layout.params if not param.teacher]
        self._task_params = {param.name for param in self._params if layout.belongs_to_task(param.name)}
        self._plans: list[tuple[Any, OptimizerPlan]] = []
        self._groups: dict[Any, ParamGroupSpec] = {}
        # Pairs of a parameter and its `start_step`, for the parameters that begin to train after step 1.
        self._late_starts: list[tuple[ParamInfo, int]] = []
        rule_of = self._match(rules)
        no_decay = self._exempt_from_decay(config)
        depths = self._depths(config)
        top_depth = max(depths.values(), default=0)
        self.phases = phases.resolve(patterns, layout)
        phases_of = {param.index: self._phases_of(param, patterns) for param in self._params}
        self._unphased = [param for param in self._params if patterns and not phases_of[param.index]]
        mains = {names: self._plan_for(optimizer, names) for names in dict.fromkeys(phases_of.values())}
        for main in mains.values():
            if not (rules or depths or class_of(main.factory) in (Muon, torch.optim.Muon, torch.optim.LBFGS)):
                # Nothing calls for other groups than the usual two: the first with weight decay, the second without.
                # A user's factory may rely on getting exactly these two, so both are passed even if one stays empty.
                for settings in ({}, {"weight_decay": 0.0}):
                    self._group_like(ParamGroupSpec("default", settings, is_always_passed=True), main)

        for param in self._params:
            main = mains[phases_of[param.index]]
            plan, scale, label_parts = main, 1.0, []
            settings = {"weight_decay": 0.0} if len(param.shape) < 2 or param.name in no_decay else {}
            if rule := rule_of.get(param.name):
                plan = main if rule.optimizer is None else self._plan_for(rule.optimizer, main.phases)
                scale = rule.lr_scale
                settings |= rule.settings
                label_parts.append(_unique_tag(rule, rules))
                if rule.start_step > 1:
                    self._late_starts.append((param, rule.start_step))
            if class_of(plan.factory) is Muon:
                settings = self._muon_settings(param, plan.factory) | settings
                label_parts.append("muon" if settings["use_muon"] else "adamw")
            elif class_of(plan.factory) is torch.optim.Muon and len(param.shape) != 2:
                muons_own = _default_arguments(plan.factory).keys() - {"lr", "weight_decay", "eps"}
                settings = {key: value for key, value in settings.items() if key not in muons_own}
                plan = self._adamw_beside_torchs_muon(plan)
                label_parts.append("adamw")
            elif class_of(plan.factory) is torch.optim.LBFGS:
                settings = dict(rule.settings) if rule else {}  # L-BFGS takes a single group, and has no weight decay.
            if config.layer_decay and depths:
                scale *= config.layer_decay ** (top_depth - depths[param.name])
                label_parts.append(f"layer_{depths[param.name]}")
            spec = ParamGroupSpec("/".join(label_parts) or "default", settings, scale, rule)
            self._group_like(spec, plan).params.append(param)
        self.plans = [plan for _, plan in self._plans]
        self.labels = {param.name: group.label for group in self._groups.values() for param in group.params}
        self._require_something_to_train()

    def waiting_at(self, step: int) -> list[ParamInfo]:
        """Return the parameters that do not train yet at `step`, because their `start_step` is later."""
        return [param for param, start in self._late_starts if step < start]

    def freezing_until_start_step(self, step: int) -> AbstractContextManager[None]:
        """Return a context that freezes the parameters whose `start_step` is later than `step`."""
        return phases.freezing(self.waiting_at(step))

    def require_phases_cover_all(self) -> None:
        """Refuse a trainable parameter that none of the task's phases would ever update."""
        if names := [param.name for param in self._unphased if param.trainable and param.shape.numel()]:
            raise Refusal(
                f"{listing(names, 3)} would never train, as no phase of the task names it.",
                "Add each such parameter to one of the task's `phases`, or to trainer.freeze.",
            )

    @staticmethod
    def _phases_of(param: ParamInfo, patterns: Mapping[str, list[str]]) -> tuple[str, ...]:
        return tuple(phase for phase, own in patterns.items() if any(matches(name, own) for name in param.names))

    def _match(self, rules: list[ParamGroupRule]) -> dict[str, ParamGroupRule]:
        """Return the first rule that matches each parameter, by the parameter's name."""
        rule_of: dict[str, ParamGroupRule] = {}
        for rule in rules:
            for pattern in rule.match:
                found = [param.name for param in phases.matching(self._layout, pattern, f"{rule.key}.match")]
                rule_of = dict.fromkeys(found, rule) | rule_of
            matched = [param for param in self._params if rule_of.get(param.name) is rule]
            if not any(param.trainable for param in matched):
                reason = "is frozen" if matched else "is taken by an earlier item, and the first match wins"
                self.notes.append(f"{rule.key} has no effect: all that it matches ({listing(rule.match)}) {reason}")
        return rule_of

    def _exempt_from_decay(self, config: TrainerConfig) -> set[str]:
        """Return the names of the parameters that `trainer.use_no_weight_decay` exempts from weight decay."""
        if not config.use_no_weight_decay:
            if callable(getattr(self._model, "no_weight_decay", None)):
                self.notes.append("the model's no_weight_decay() is not used; set trainer.use_no_weight_decay=true")
            return set()
        listed = layers.exempt_from_decay(self._layout.root.module, self._params)
        if not listed:
            self.notes.append("trainer.use_no_weight_decay has no effect: no parameter is in a no_weight_decay() list")
        return listed

    def _depths(self, config: TrainerConfig) -> dict[str, int]:
        """Return each parameter's layer number, or an empty dict if layer decay is off.

        The task's parameters belong to the top layer.
        """
        if config.layer_decay in (None, 1):
            return {}
        depths = layers.depths(self._model, self._layout.model_params)
        depths |= dict.fromkeys(self._task_params, max(depths.values()))
        if len(set(depths.values())) == 1:
            self.notes.append("trainer.layer_decay has no effect: the model has one layer")
        return depths

    def _plan_for(self, optimizer: Any, phase_names: tuple[str, ...]) -> OptimizerPlan:
        """Return the plan for a `_target_` spec or a factory. Equal optimizers of the same phases share a plan."""
        for known, plan in self._plans:
            if known == optimizer and plan.phases == phase_names:
                return plan
        plan = OptimizerPlan(targets.factory(optimizer) if targets.is_spec(optimizer) else optimizer, phase_names)
        self._plans.append((optimizer, plan))
        return plan

    def _group_like(self, spec: ParamGroupSpec, plan: OptimizerPlan) -> ParamGroupSpec:
        """Return the plan's group that has the label, settings and rule of `spec`. If there is none, add `spec`."""
        key = (plan, spec.label, repr(spec.settings), spec.rule)
        if key not in self._groups:
            self._groups[key] = spec
            plan.groups.append(spec)
        return self._groups[key]

    @cached_property
    def _heads(self) -> set[str]:
        """The names of the output layers' parameters. The task's parameters count among them."""
        return layers.heads(self._model, self._layout.model_params) | self._task_params

    def _muon_settings(self, param: ParamInfo, factory: OptimizerFactory) -> dict[str, Any]:
        """Return the settings that tell the harness's Muon whether and how to treat the parameter as a matrix."""
        is_matrix = sum(size > 1 for size in param.shape) > 1 and (param.shape[0] > 1 or layers.is_convolution(param))
        use_muon = is_matrix and not layers.is_embedding(param) and param.name not in self._heads
        settings: dict[str, Any] = {"use_muon": use_muon}
        if use_muon and len(param.shape) > 2 and not layers.is_convolution(param):
            settings["stacked"] = True
        if use_muon and (groups := layers.input_groups(param)):
            settings["transposed"] = groups
        if self._in_fp32 and _default_arguments(factory).get("ns_dtype") is None:
            settings["ns_dtype"] = "float32"
        return settings

    def _adamw_beside_torchs_muon(self, plan: OptimizerPlan) -> OptimizerPlan:
        """Plan an AdamW for the parameters that `torch.optim.Muon` rejects. It gets Muon's rate and weight decay."""
        self.notes.append(
            "torch.optim.Muon takes only matrices, so AdamW trains the other parameters, at the same rate and decay. "
            "It orthogonalises in bf16, so engines agree only to about 1% of an update. optimizer=muon uses fp32 under "
            "precision=fp32, takes convolutions, and leaves embeddings and heads to AdamW"
        )
        muon = _default_arguments(plan.factory)
        adamw = {"_target_": "torch.optim.AdamW", "lr": muon["lr"], "weight_decay": muon["weight_decay"]}
        return self._plan_for(adamw, plan.phases)

    def _require_something_to_train(self) -> None:
        trainable = {param.name for param in self._params if param.trainable and param.shape.numel()}
        if not trainable:
            raise Refusal("every parameter is frozen, so there is nothing to train.", "Shorten trainer.freeze.")
        if trainable <= {param.name for param in self.waiting_at(1)}:
            raise Refusal("no parameter trains at step 1.", "Leave start_step out of one item of param_groups.")
        for phase in self.phases:
            if trainable <= {param.name for param in phase.others}:
                raise Refusal(f"every parameter of the task's phase {phase.name} is frozen.", "Remove that phase.")


def as_tag(text: str) -> str:
    """Return `text` reduced to the characters that every logger accepts in a metric's name."""
    return re.sub(r"[^\w.-]+|\.\.+", "_", text).strip("._")


def _unique_tag(rule: ParamGroupRule, rules: list[ParamGroupRule]) -> str:
    """Return the rule's name for the logs. If the name alone is ambiguous, the rule's position is appended."""
    tag = as_tag(rule.name)
    is_unique = tag not in ("", "default") and sum(as_tag(other.name) == tag for other in rules) == 1
    return tag if is_unique else f"{tag or 'group'}_{rules.index(rule)}"


def class_of(factory: OptimizerFactory) -> Any:
    """Return the class or function that `factory` calls, which is `factory` itself unless that is a `partial`."""
    return factory.func if isinstance(factory, partial) else factory


def _default_arguments(factory: OptimizerFactory) -> dict[str, Any]:
    """Return the default of each of the factory's arguments. A keyword bound by `partial` is a default too."""
    return {name: argument.default for name, argument in inspect.signature(factory).parameters.items()}

"""Dividing a model's parameters among optimizers and their groups, as the config says."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from harness.config import targets
from harness.config.param_groups import Rule
from harness.config.parse import matches
from harness.config.schema import TrainerConfig
from harness.engines.layout import Layout, ParamInfo
from harness.engines.tree import model_of
from harness.errors import Refusal, listing, suggest
from harness.optim import layers
from harness.optim.muon import Muon

OptimizerFactory = Callable[..., torch.optim.Optimizer]


@dataclass(eq=False)
class Group:
    """Parameters with the same settings, the frozen ones too."""

    label: str  # under which its rate is logged. Groups that differ only in weight decay have the same.
    settings: dict[str, Any]  # those that differ from the optimizer's own
    scale: float = 1.0  # of the rate
    rule: Rule | None = None
    params: list[ParamInfo] = field(default_factory=list)
    is_always_given: bool = False  # to the optimizer, even with nothing in it

    @property
    def trainable(self) -> list[ParamInfo]:
        """Those of its parameters that have required a gradient at any time."""
        return [param for param in self.params if param.trainable and param.shape.numel()]


@dataclass(eq=False)
class OptimizerPlan:
    """One optimizer, before it is built."""

    factory: OptimizerFactory
    groups: list[Group] = field(default_factory=list)


class Grouping:
    """`optimizer` is the run's own, as a spec or a function. `exact` asks for fp32 wherever there is a choice."""

    def __init__(
        self,
        layout: Layout,
        optimizer: Any,
        rules: list[Rule],
        config: TrainerConfig,
        exact: bool,
    ) -> None:
        self.notes: list[str] = []
        self._tree, self._model, self._exact = layout.root.module, model_of(layout.root.module), exact
        self._params = params = [param for param in layout.params if not param.teacher]
        self._model_params = layout.model_params
        self._of_task = {param.name for param in params if layout.is_tasks(param.name)}  # they count as heads
        self._heads: set[str] | None = None
        self._plans: list[tuple[Any, OptimizerPlan]] = []
        self._groups: dict[Any, Group] = {}
        chosen, exempt, depths = self._apply(rules), self._exempt(config), self._depths(config)
        top, main = max(depths.values(), default=0), self._plan_of(optimizer)
        if not (rules or depths or _class_of(main.factory) in (Muon, torch.optim.Muon)):
            for settings in ({}, {"weight_decay": 0.0}):  # a user's function may count on these two, in this order
                self._group(main, "default", settings).is_always_given = True
        for param in params:
            rule = chosen.get(param.name)
            plan = self._plan_of(rule.optimizer) if rule and rule.optimizer is not None else main
            settings = {"weight_decay": 0.0} if len(param.shape) < 2 or param.name in exempt else {}
            settings |= rule.settings if rule else {}
            words = [_tag(rule, rules)] if rule else []
            if _class_of(plan.factory) is Muon:
                settings = self._muon_settings(param, plan.factory) | settings
                words.append("muon" if settings["use_muon"] else "adamw")
            elif _class_of(plan.factory) is torch.optim.Muon and len(param.shape) != 2:
                plan = self._beside_torchs_muon(plan.factory)
                words.append("adamw")
            scale = rule.lr_scale if rule else 1.0
            if config.layer_decay and depths:
                scale *= config.layer_decay ** (top - depths[param.name])
                words.append(f"layer_{depths[param.name]}")
            self._group(plan, "/".join(words) or "default", settings, scale, rule).params.append(param)
        self.plans = [plan for _, plan in self._plans]
        self._starts = [(param, rule.start_step) for param in params if (rule := chosen.get(param.name))]
        self._starts = [(param, start) for param, start in self._starts if start > 1]
        self._require_something_to_train()

    def waiting_at(self, step: int) -> list[ParamInfo]:
        """The parameters whose `start_step` is later than this step."""
        return [param for param, start in self._starts if step < start]

    @contextmanager
    def holding_back(self, step: int) -> Iterator[None]:
        """Inside the block, those parameters are frozen."""
        frozen = [it.tensor.requires_grad_(False) for it in self.waiting_at(step) if it.tensor.requires_grad]
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def _apply(self, rules: list[Rule]) -> dict[str, Rule]:
        """The first rule that matches each parameter."""
        chosen: dict[str, Rule] = {}
        for rule in rules:
            for pattern in rule.match:
                found = [it for it in self._params if any(matches(name, [pattern]) for name in it.names)]
                if not found:
                    names = {name for name, _ in self._tree.named_modules() if name} | {it.name for it in self._params}
                    raise Refusal(
                        f"{rule.key}.match has {pattern}, which matches no parameter.", suggest(pattern, names)
                    )
                chosen = {param.name: rule for param in found} | chosen
            own = [param for param in self._params if chosen.get(param.name) is rule]
            if not any(param.trainable for param in own):
                reason = "is frozen" if own else "is taken by an earlier item, and the first match wins"
                self.notes.append(f"{rule.key} has no effect: all that it matches ({listing(rule.match)}) {reason}")
        return chosen

    def _exempt(self, config: TrainerConfig) -> set[str]:
        if not config.use_no_weight_decay:
            if callable(getattr(self._model, "no_weight_decay", None)):
                self.notes.append("the model's no_weight_decay() is not used; set trainer.use_no_weight_decay=true")
            return set()
        if (listed := layers.exempt_from_decay(self._tree, self._params)) is None:
            self.notes.append("trainer.use_no_weight_decay has no effect: the model has no no_weight_decay()")
        return listed or set()

    def _depths(self, config: TrainerConfig) -> dict[str, int]:
        if config.layer_decay in (None, 1):
            return {}
        depths = layers.depths(self._model, self._model_params)
        depths |= dict.fromkeys(self._of_task, max(depths.values()))
        if len(set(depths.values())) == 1:
            self.notes.append("trainer.layer_decay has no effect: the model has one layer")
        return depths

    def _plan_of(self, optimizer: Any) -> OptimizerPlan:
        """Items that name the same optimizer share it."""
        for known, plan in self._plans:
            if known == optimizer:
                return plan
        plan = OptimizerPlan(targets.factory(optimizer) if targets.is_spec(optimizer) else optimizer)
        self._plans.append((optimizer, plan))
        return plan

    def _group(
        self, plan: OptimizerPlan, label: str, settings: dict[str, Any], scale: float = 1.0, rule: Rule | None = None
    ) -> Group:
        key = (plan, label, repr(settings), rule)
        if key not in self._groups:
            plan.groups.append(self._groups.setdefault(key, Group(label, settings, scale, rule)))
        return self._groups[key]

    def _muon_settings(self, param: ParamInfo, factory: OptimizerFactory) -> dict[str, Any]:
        if self._heads is None:
            self._heads = layers.heads(self._model, self._model_params) | self._of_task
        is_matrix = sum(size > 1 for size in param.shape) > 1 and (param.shape[0] > 1 or layers.is_convolution(param))
        settings: dict[str, Any] = {
            "use_muon": is_matrix and not layers.is_embedding(param) and param.name not in self._heads
        }
        if settings["use_muon"] and len(param.shape) > 2 and not layers.is_convolution(param):
            settings["stacked"] = True
        if self._exact and _arguments(factory).get("ns_dtype") is None:
            settings["ns_dtype"] = "float32"
        return settings

    def _beside_torchs_muon(self, factory: OptimizerFactory) -> OptimizerPlan:
        self.notes.append(
            "torch.optim.Muon takes only matrices, so AdamW trains the other parameters, at the same rate and decay. "
            "It orthogonalises in bf16, so engines agree only to about 1% of an update. optimizer=muon uses fp32 under "
            "precision=fp32, takes convolutions, and leaves embeddings and heads to AdamW"
        )
        given = _arguments(factory)
        return self._plan_of({"_target_": "torch.optim.AdamW", **{key: given[key] for key in ("lr", "weight_decay")}})

    def _require_something_to_train(self) -> None:
        trainable = {param.name for param in self._params if param.trainable and param.shape.numel()}
        if not trainable:
            raise Refusal("every parameter is frozen, so there is nothing to train.", "Shorten trainer.freeze.")
        if trainable <= {param.name for param in self.waiting_at(1)}:
            raise Refusal("no parameter trains at step 1.", "Leave start_step out of one item of param_groups.")


def as_tag(text: str) -> str:
    """The text in the characters that every logger takes in the name of a value."""
    return re.sub(r"[^\w.-]+|\.\.+", "_", text).strip("._")


def _tag(rule: Rule, rules: list[Rule]) -> str:
    tag = as_tag(rule.name)
    is_unique = tag not in ("", "default") and sum(as_tag(other.name) == tag for other in rules) == 1
    return tag if is_unique else f"{tag or 'group'}_{rules.index(rule)}"


def _class_of(factory: OptimizerFactory) -> Any:
    return factory.func if isinstance(factory, partial) else factory


def _arguments(factory: OptimizerFactory) -> dict[str, Any]:
    return {name: it.default for name, it in inspect.signature(factory).parameters.items()}

"""The model as it was before wrapping: its parameters by true name, and the units that they fall into."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from harness.compat.torch_names import buffer_slots, is_persistent, parameter_slots, storage_id, tree_leaves
from harness.engines.tree import Teacher, Tree, base_of, model_of
from harness.errors import Refusal, listing, suggest

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass
class ParamInfo:
    """One parameter. A tied one has several names and sites; the first name is its own."""

    index: int
    shape: torch.Size
    trainable: bool  # whether it has required a gradient at any time in the run
    names: list[str] = field(default_factory=list)
    sites: list[tuple[nn.Module, str]] = field(default_factory=list)
    dtype: torch.dtype = torch.float32  # as it was built
    teacher: Teacher | None = None  # that it belongs to
    follows: "ParamInfo | None" = None  # the model's parameter, if this one holds its moving average
    is_base: bool = False  # under LoRA: it never trains, and is kept in the type that the run computes in

    @property
    def never_trains(self) -> bool:
        """Whether it needs no gradient, fp32 copy or optimizer state, so that no sharding library sees it."""
        return self.is_base or self.teacher is not None

    @property
    def name(self) -> str:
        """The name under which it is saved."""
        return self.names[0]

    @property
    def full_dtype(self) -> torch.dtype:
        """The type of its whole values between passes: fp32, unless the user has made a teacher in another type."""
        return self.dtype if self.teacher and not self.teacher.dtype else torch.float32

    @property
    def tensor(self) -> torch.Tensor:
        """The parameter that the module holds."""
        module, attribute = self.sites[0]
        return parameter_slots(module)[attribute]

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """Those of a contiguous tensor of its shape."""
        return tuple(self.shape[dimension + 1 :].numel() for dimension in range(len(self.shape)))

    @property
    def is_renormalised(self) -> bool:
        """Whether it is an embedding with `max_norm`, whose rows change as they are looked up."""
        embeddings = (module for module, _ in self.sites if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        return any(module.max_norm is not None for module in embeddings)

    def replace(self, values: torch.Tensor) -> None:
        """Put a new parameter with these values at each of its sites."""
        self.put(nn.Parameter(values, requires_grad=self.trainable))

    def put(self, tensor: torch.Tensor) -> None:
        """Put this tensor at each of its sites."""
        for module, attribute in self.sites:
            parameter_slots(module)[attribute] = tensor


@dataclass(eq=False)
class Unit:
    """A module whose parameters are gathered together. The root, with the path "", has all that are left."""

    path: str
    module: nn.Module
    params: list[ParamInfo] = field(default_factory=list)

    @cached_property
    def numel(self) -> int:
        """The elements of its parameters."""
        return sum(param.shape.numel() for param in self.params)

    @property
    def is_teachers(self) -> bool:
        """Whether its parameters are a teacher's."""
        return bool(self.params) and self.params[0].teacher is not None

    @property
    def never_trains(self) -> bool:
        """Whether they are a teacher's or LoRA's base. A unit has either only such parameters, or none."""
        return bool(self.params) and self.params[0].never_trains

    @cached_property
    def trainable_numel(self) -> int:
        """The elements of those that train."""
        return sum(param.shape.numel() for param in self.params if param.trainable)


def list_parameters(model: nn.Module) -> list[ParamInfo]:
    """Each parameter once, in the model's order, with all its names."""
    params: dict[int, ParamInfo] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in parameter_slots(module).items():
            if parameter is not None:
                param = params.setdefault(
                    id(parameter),
                    ParamInfo(len(params), parameter.shape, parameter.requires_grad, dtype=parameter.dtype),
                )
                param.names.append(f"{path}.{attribute}" if path else attribute)
                param.sites.append((module, attribute))
    return list(params.values())


def users_attributes(parameter: torch.Tensor) -> dict[str, Any]:
    """What the model's code has noted on a parameter, such as a flag for its optimizer."""
    libraries = ("_harness_", "_fsdp_", "_is_param")
    return {name: value for name, value in vars(parameter).items() if not name.startswith(libraries)}


def sparse_refusal(name: str, place: str) -> Refusal:
    """The error for a parameter whose gradient is sparse."""
    return Refusal(
        f"{name} gets sparse gradients, which cannot be sharded or reduced" + (f", at {place}" if place else "."),
        "Build its layer with sparse=False, and use a dense optimizer such as AdamW.",
    )


class Layout:
    """A model's or a Tree's parameters, buffers and units.

    `wrap` names the units' classes; None finds the repeated blocks.
    """

    def __init__(self, model: nn.Module, wrap: list[str] | None) -> None:
        self.params = list_parameters(model)
        self.root = Unit("", model)
        self.notes: list[str] = []
        self._modules = dict(model.named_modules())
        self.follow_replacements()
        self.first_shapes = {name: buffer.shape for name, buffer in self.buffers.items()}  # from the constructor
        self.all_buffer_names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        self.teachers = model.teachers if isinstance(model, Tree) else []
        self.task_prefix = f"{model.task_path}." if isinstance(model, Tree) else None
        self.model_params = [param for param in self.params if not self.is_tasks(param.name)]
        self._mark_teachers()
        paths = self._repeated_blocks() if wrap is None else self._of_classes(wrap)
        paths = self._without_ties(paths | {teacher.path for teacher in self.teachers})
        units = {path: Unit(path, self._modules[path]) for path in self._modules if path in paths}
        # Under LoRA the units have the base. What trains is small, and is gathered and reduced at once, as the root.
        base, self.base_root = base_of(model), Unit("", model)
        for param in self.params:
            param.is_base = param.name in base
            if base and not param.never_trains:
                self.root.params.append(param)
            else:
                units.get(_owner(param.name, paths), self.base_root if base else self.root).params.append(param)
        # Innermost first, the order of wrapping.
        self.units = sorted((unit for unit in units.values() if unit.params), key=lambda unit: -unit.path.count("."))
        counts = Counter(type(unit.module).__name__ for unit in self.units if not unit.is_teachers)
        self.description = " + ".join([*(f"{count} x {name}" for name, count in counts.items()), "root"])

    def follow_replacements(self) -> None:
        """Take the Parameter objects that the modules hold now as the ones that they must hold between passes."""
        self.tensors = [param.tensor for param in self.params]
        self._slots = [
            (parameter_slots(module), name, it.tensor, it) for it in self.params for module, name in it.sites
        ]

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers of the state dict. Looked up anew, since the model may add or replace them."""
        return {
            f"{path}.{name}" if path else name: buffer
            for path, module in self.root.module.named_modules(remove_duplicate=False)
            for name, buffer in buffer_slots(module).items()
            if buffer is not None and is_persistent(module, name)
        }

    @property
    def model_buffers(self) -> dict[str, torch.Tensor]:
        """Those of them that are not the task's."""
        return {name: buffer for name, buffer in self.buffers.items() if not self.is_tasks(name)}

    def is_tasks(self, name: str) -> bool:
        """Whether a tensor or a module of this name belongs to the task."""
        return self.task_prefix is not None and f"{name}.".startswith(self.task_prefix)

    def views_of_parameters(self) -> dict[int, list[torch.Tensor]]:
        """The buffers and attributes that lie on a parameter's memory, by the parameter's index."""
        indices = {storage_id(it.tensor.untyped_storage()): it.index for it in self.params if it.shape.numel()}
        views = defaultdict(list)
        for module in self._modules.values():
            for name, value in [*vars(module).items(), *buffer_slots(module).items()]:
                # torch's older spectral_norm leaves such an attribute, which it replaces before any use.
                is_left_out = name in ("_parameters", "_buffers", "_modules") or f"{name}_orig" in parameter_slots(
                    module
                )
                for leaf in tree_leaves(value) if value is not None and not is_left_out else ():
                    if type(leaf) is torch.Tensor and leaf.layout == torch.strided:
                        views[indices.get(storage_id(leaf.untyped_storage()), -1)].append(leaf)
        return {index: found for index, found in views.items() if index >= 0}

    def holder_of(self, buffer_name: str) -> tuple[nn.Module, str] | None:
        """The module and the attribute where a buffer of this name is, or could be put."""
        path, _, attribute = buffer_name.rpartition(".")
        try:
            module = self.root.module.get_submodule(path)
        except AttributeError:
            return None
        return None if attribute in parameter_slots(module) else (module, attribute)

    def set_buffer(self, name: str, values: torch.Tensor | None, device: torch.device) -> None:
        """Give a buffer these values: in place if they fit, and otherwise as a new tensor."""
        module, attribute = self.holder_of(name) or (nn.Module(), name)
        old = dict(buffer_slots(module).items()).get(attribute)
        if old is not None and values is not None and old.shape == values.shape:
            old.data.copy_(values)
        else:
            vars(module).pop(attribute, None)
            buffer_slots(module)[attribute] = None if values is None else values.to(device, copy=True)

    def remember_buffers(self) -> Callable[[], None]:
        """A function that puts back the buffers of the state dict: the same tensors, with the values that they had."""
        modules = [(module, set(buffer_slots(module).keys())) for module in self.root.module.modules()]
        saved = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module, _ in modules
            for name, buffer in buffer_slots(module).items()
            if is_persistent(module, name)
        ]

        def put_back() -> None:
            for module, names in modules:
                for name in [it for it in set(buffer_slots(module).keys()) - names if is_persistent(module, it)]:
                    del buffer_slots(module)[name]
            for module, name, buffer, values in saved:
                buffer_slots(module)[name] = buffer
                if values is not None and buffer.shape == values.shape:
                    buffer.data.copy_(values)
                elif values is not None:  # it was resized in place
                    buffer.data = values

        return put_back

    @property
    def aliases(self) -> dict[str, str]:
        """The other names of the model's tied parameters, each with the parameter's own."""
        return {alias: param.name for param in self.params for alias in param.names[1:] if not self.is_tasks(alias)}

    def outermost(self) -> list[nn.Module]:
        """The model's units that lie in no other; with no units, the model."""
        units = {unit.path: unit for unit in self.units if not self.is_tasks(unit.path)}
        found = [unit.module for path, unit in units.items() if not _owner(path.rpartition(".")[0], set(units))]
        return found or [model_of(self.root.module)]

    def require_unchanged(self, thoroughly: bool) -> None:
        """Refuse a model in which a parameter has been replaced or removed; `thoroughly`, also one with a new one."""
        changed = [it.name for slots, name, tensor, it in self._slots if name not in slots or slots[name] is not tensor]
        if thoroughly:
            known = {id(tensor) for _, _, tensor, _ in self._slots}
            changed += [name for name, it in self.root.module.named_parameters() if id(it) not in known]
        if changed:
            raise Refusal(
                f"these parameters were added, replaced or removed during the run: {listing(dict.fromkeys(changed))}.",
                "They would be neither trained nor saved. Make all parameters in the model's constructor, and change "
                "their values in place.",
            )

    def _mark_teachers(self) -> None:
        originals = {param.name: param for param in self.model_params}
        for teacher in self.teachers:
            for param in (it for it in self.params if it.name.startswith(f"{teacher.path}.")):
                param.teacher = teacher
                param.follows = originals[param.name.removeprefix(f"{teacher.path}.")] if teacher.follows_ema else None

    def _repeated_blocks(self) -> set[str]:
        """Of the model, and of each teacher. What else a task has is usually small, and is left to the root."""
        found = repeated_blocks(model_of(self.root.module))
        return found | {f"{it.path}.{path}" for it in self.teachers for path in repeated_blocks(it.module)}

    def _of_classes(self, names: list[str]) -> set[str]:
        classes = {path: type(module).__name__ for path, module in self._modules.items() if _can_be_unit(module)}
        for name in names:
            if name not in classes.values():
                hint = suggest(name, set(classes.values()))
                raise Refusal(f"engine.wrap names {name}, but the model has no such module with parameters.", hint)
        return {path for path, name in classes.items() if name in names and path}

    def _without_ties(self, paths: set[str]) -> set[str]:
        """A tied parameter must lie in one unit, so the units that it would straddle are not wrapped."""
        kept = set(paths)
        for param in self.params:
            while len(owners := {_owner(name, kept) for name in param.names}) > 1:
                kept.remove(max(owners, key=len))
        if kept != paths:
            self.notes.append(f"not wrapped, as they share parameters with others: {listing(sorted(paths - kept))}")
        return kept


def _owner(name: str, paths: set[str]) -> str:
    while name and name not in paths:
        name = name.rpartition(".")[0]
    return name


def _can_be_unit(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None


def repeated_blocks(model: nn.Module) -> set[str]:
    """The outermost listed modules of a class that occurs twice or more. Blocks are preferred to single layers."""
    listed = {
        f"{path}.{name}" if path else name: child
        for path, parent in model.named_modules()
        if isinstance(parent, _CONTAINERS)
        for name, child in parent.named_children()
        if _can_be_unit(child)
    }
    blocks = {path: module for path, module in listed.items() if next(module.children(), None) is not None}
    named = {path: module for path, module in blocks.items() if type(module) is not nn.Sequential}
    layers = {path: module for path, module in listed.items() if any(p.dim() > 1 for p in module.parameters())}
    for candidates in (named, blocks, layers):
        counts = Counter(type(module) for module in candidates.values())
        paths = {path for path, module in candidates.items() if counts[type(module)] > 1}
        if paths:
            return {path for path in paths if not _owner(path.rpartition(".")[0], paths)}
    return set()

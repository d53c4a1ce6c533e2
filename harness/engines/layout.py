"""A description of the model before any engine wraps it: its parameters, its buffers and its units.

A *unit* is a module whose parameters are unsharded together, like a module that one would wrap in FSDP by hand.
Parameters keep the names that they have in the plain model.

The *task* defines the loss, and may have modules of its own. A *teacher* is a module of the task that never trains.
*LoRA's base* is the set of frozen, pretrained parameters of a model that trains with LoRA.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from harness.compat.torch_names import (
    buffer_slots,
    is_persistent,
    module_slots,
    parameter_slots,
    storage_id,
    tree_leaves,
)
from harness.engines.boxes import Box, Region
from harness.engines.tree import ModuleTree, Teacher, base_of, model_of
from harness.errors import Refusal, listing, suggest
from harness.parallel.tensor import Cut

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass
class ParamInfo:
    """The description of one parameter, which stays valid whatever an engine does to its tensor.

    Attributes:
        index: The position in `Layout.params`.
        shape: The full shape.
        trainable: Whether the parameter has required a gradient at any time in the run.
        names: The parameter's qualified names. A tied parameter has several.
        sites: For each name, the module that holds the parameter, and the name of the attribute in that module.
        dtype: The dtype in which the parameter was built.
        teacher: The teacher that the parameter belongs to, if any.
        follows: For a teacher that is the model's moving average (EMA), the model's parameter that this one averages.
        is_base: Whether the parameter belongs to LoRA's base, which never trains and is kept in the compute dtype.
        cut: How tensor or expert parallelism divides the parameter, if it does.
        is_quantized: Whether the parameter's layer holds it in 4 bits.
    """

    index: int
    shape: torch.Size
    trainable: bool
    names: list[str] = field(default_factory=list)
    sites: list[tuple[nn.Module, str]] = field(default_factory=list)
    dtype: torch.dtype = torch.float32
    teacher: Teacher | None = None
    follows: "ParamInfo | None" = None
    is_base: bool = False
    cut: Cut | None = None
    is_quantized: bool = False

    @property
    def local_shape(self) -> torch.Size:
        """The shape that this rank's layer computes with: a slice if `cut` is set, and otherwise the full shape."""
        return self.cut.local_shape(self.shape) if self.cut else self.shape

    @property
    def local_region(self) -> Region:
        """The elements of the full parameter that this rank's layer computes with."""
        whole = Box.whole(self.shape)
        if self.cut is None:
            return Region.of_box(self.shape, whole)
        boxes = [whole.narrow(self.cut.dim, start, length) for start, length in self.cut.spans(self.shape)]
        return Region(self.shape, tuple(box for box in boxes if box.numel))

    @property
    def never_trains(self) -> bool:
        """Whether the parameter belongs to a teacher or to LoRA's base.

        Such a parameter needs no gradient, fp32 copy or optimizer state. So the on-demand schedule shards it without
        the help of a sharding library.
        """
        return self.is_base or self.teacher is not None

    @property
    def name(self) -> str:
        """The first of `names`, under which the parameter is saved."""
        return self.names[0]

    @property
    def full_dtype(self) -> torch.dtype:
        """The dtype that the unsharded parameter has between two runs of the model.

        This is fp32, except in a teacher without a `dtype`, whose parameters keep the dtypes they were built in.
        """
        return self.dtype if self.teacher and not self.teacher.dtype else torch.float32

    @property
    def tensor(self) -> torch.Tensor:
        """The Parameter object that the module holds at the moment."""
        module, attribute = self.sites[0]
        return parameter_slots(module)[attribute]

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The strides of a contiguous tensor of the parameter's shape."""
        return tuple(self.shape[dimension + 1 :].numel() for dimension in range(len(self.shape)))

    @property
    def is_renormalised(self) -> bool:
        """Whether the parameter is the weight of an embedding with `max_norm`, which changes the rows it looks up."""
        embeddings = (module for module, _ in self.sites if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        return any(module.max_norm is not None for module in embeddings)

    def replace(self, values: torch.Tensor) -> None:
        """Put a new Parameter with these `values` into every module that holds this parameter."""
        self.put(nn.Parameter(values, requires_grad=self.trainable))

    def put(self, tensor: torch.Tensor) -> None:
        """Put `tensor` itself, not wrapped in a new Parameter, into every module that holds this parameter."""
        for module, attribute in self.sites:
            parameter_slots(module)[attribute] = tensor


@dataclass(eq=False)
class Unit:
    """A module whose parameters are unsharded together.

    The *root* unit has the path "", and holds the parameters that belong to no other unit.
    """

    path: str
    module: nn.Module
    params: list[ParamInfo] = field(default_factory=list)

    @cached_property
    def numel(self) -> int:
        """The number of elements in the unit's parameters."""
        return sum(param.shape.numel() for param in self.params)

    @property
    def belongs_to_teacher(self) -> bool:
        """Whether the unit's parameters belong to a teacher."""
        return bool(self.params) and self.params[0].teacher is not None

    @property
    def never_trains(self) -> bool:
        """Whether the parameters belong to a teacher or to LoRA's base. No unit mixes such parameters with others."""
        return bool(self.params) and self.params[0].never_trains


def list_parameters(model: nn.Module) -> list[ParamInfo]:
    """Return a description of each parameter of `model`, in order. A tied parameter appears once."""
    params: dict[int, ParamInfo] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in parameter_slots(module).items():
            if parameter is not None:
                new = ParamInfo(len(params), parameter.shape, parameter.requires_grad, dtype=parameter.dtype)
                param = params.setdefault(id(parameter), new)
                param.names.append(f"{path}.{attribute}" if path else attribute)
                param.sites.append((module, attribute))
    return list(params.values())


def user_attributes(parameter: torch.Tensor) -> dict[str, Any]:
    """Return the Python attributes that the user's code has set on `parameter`, such as an optimizer's flag."""
    library_prefixes = ("_harness_", "_fsdp_", "_is_param")
    return {name: value for name, value in vars(parameter).items() if not name.startswith(library_prefixes)}


def sparse_refusal(name: str, place: str) -> Refusal:
    """Return the error for the parameter `name`, whose gradient is sparse. `place` is the user's line, or empty."""
    return Refusal(
        f"{name} gets sparse gradients, which cannot be sharded or reduced" + (f", at {place}" if place else "."),
        "Build its layer with sparse=False, and use a dense optimizer such as AdamW.",
    )


class Layout:
    """The parameters, buffers and units of a model or a `ModuleTree`.

    Args:
        model: The model, or the tree of the model and the task's modules.
        wrap: The names of the classes whose instances become units. With None, the units are the repeated blocks.

    Attributes:
        params: All parameters, including the task's.
        model_params: The parameters that do not belong to the task.
        tensors: The Parameter object of each of `params`, as `record_parameters` last recorded it.
        units: The units other than `root` and `base_root`. The innermost come first, which is the order of wrapping.
        root: The unit of the parameters that lie in no other unit. Under LoRA, it holds exactly the parameters that can
            train, wherever they lie.
        base_root: Under LoRA, the unit of the frozen parameters that lie in no other unit. Otherwise it is empty.
        initial_buffer_shapes: The shape of each persistent buffer, as the model's constructor made it.
        all_buffer_names: The names of all buffers, persistent or not.
        task_prefix: The prefix of all names that belong to the task, or None if the task has no modules.
        description: A summary of the units, such as "12 x Block + root".
        notes: Remarks for the user about the choice of units.

    Raises:
        Refusal: If `wrap` names a class of which the model has no module with parameters.
    """

    def __init__(self, model: nn.Module, wrap: list[str] | None) -> None:
        self.params = list_parameters(model)
        self.root, self.base_root = Unit("", model), Unit("", model)
        self.notes: list[str] = []
        self._modules = dict(model.named_modules())
        self.record_parameters()
        self.initial_buffer_shapes = {name: buffer.shape for name, buffer in self.buffers.items()}
        self.all_buffer_names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        self.teachers = model.teachers if isinstance(model, ModuleTree) else []
        self.task_prefix = f"{model.task_path}." if isinstance(model, ModuleTree) else None
        self.model_params = [param for param in self.params if not self.belongs_to_task(param.name)]
        self._mark_teachers()
        paths = self._repeated_blocks() if wrap is None else self._paths_of_classes(wrap)
        paths = self._without_ties(paths | {teacher.path for teacher in self.teachers})
        units = {path: Unit(path, self._modules[path]) for path in self._modules if path in paths}
        # Under LoRA the blocks' units hold only the base. The trainable parameters are few, so all of them go to the
        # root unit. One all-gather and one reduce-scatter then serve them all.
        base = base_of(model)
        outside = self.base_root if base else self.root
        for param in self.params:
            param.is_base = param.name in base
            if base and not param.never_trains:
                self.root.params.append(param)
            else:
                units.get(_enclosing_path(param.name, paths), outside).params.append(param)
        self.units = sorted((unit for unit in units.values() if unit.params), key=lambda unit: -unit.path.count("."))
        counts = Counter(type(unit.module).__name__ for unit in self.units if not unit.belongs_to_teacher)
        self.description = " + ".join([*(f"{count} x {name}" for name, count in counts.items()), "root"])

    def record_parameters(self) -> None:
        """Record the Parameter objects that the modules hold now, as the reference for `require_unchanged`."""
        self.tensors = [param.tensor for param in self.params]
        # Each module's dicts of children and of parameters, and their content when `require_unchanged` last searched.
        self._tables: list[tuple[Any, Any]] = []
        self._structure: list[Any] | None = None
        self._slots = [
            (parameter_slots(module), name, param.tensor, param)
            for param in self.params
            for module, name in param.sites
        ]

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The persistent buffers by name. Each access looks them up again, since the model may add or replace them."""
        return {
            f"{path}.{name}" if path else name: buffer
            for path, module in self.root.module.named_modules(remove_duplicate=False)
            for name, buffer in buffer_slots(module).items()
            if buffer is not None and is_persistent(module, name)
        }

    @property
    def model_buffers(self) -> dict[str, torch.Tensor]:
        """The persistent buffers that do not belong to the task."""
        return {name: buffer for name, buffer in self.buffers.items() if not self.belongs_to_task(name)}

    def belongs_to_task(self, name: str) -> bool:
        """Return whether the tensor or module with this `name` belongs to the task."""
        return self.task_prefix is not None and f"{name}.".startswith(self.task_prefix)

    def views_of_parameters(self) -> dict[int, list[torch.Tensor]]:
        """Return the buffers and tensor attributes that share a parameter's storage, by the parameter's index."""
        nonempty = [param for param in self.params if param.shape.numel()]
        indices = {storage_id(param.tensor.untyped_storage()): param.index for param in nonempty}
        views = defaultdict(list)
        for module in self._modules.values():
            for name, value in [*vars(module).items(), *buffer_slots(module).items()]:
                # An attribute with an `_orig` parameter is skipped. torch's older spectral_norm leaves `weight` as a
                # view of `weight_orig`, but computes a new `weight` before each forward, so the view is never used.
                if name in ("_parameters", "_buffers", "_modules") or f"{name}_orig" in parameter_slots(module):
                    continue
                for leaf in tree_leaves(value):
                    is_dense = type(leaf) is torch.Tensor and leaf.layout == torch.strided
                    if is_dense and (storage := storage_id(leaf.untyped_storage())) in indices:
                        views[indices[storage]].append(leaf)
        return dict(views)

    def locate_buffer(self, buffer_name: str) -> tuple[nn.Module, str] | None:
        """Return the module and the attribute that hold, or could hold, the buffer `buffer_name`.

        Returns None if there is no such module, or if the attribute is a parameter.
        """
        path, _, attribute = buffer_name.rpartition(".")
        try:
            module = self.root.module.get_submodule(path)
        except AttributeError:
            return None
        return None if attribute in parameter_slots(module) else (module, attribute)

    def set_buffer(self, name: str, values: torch.Tensor | None, device: torch.device) -> None:
        """Set the buffer `name` to `values`: in place if the shapes match, and otherwise as a copy on `device`.

        Nothing happens if no module can hold a buffer of that name.
        """
        if (holder := self.locate_buffer(name)) is None:
            return
        module, attribute = holder
        old = dict(buffer_slots(module).items()).get(attribute)  # a TorchScript module's table has no `get`
        if old is not None and values is not None and old.shape == values.shape:
            old.data.copy_(values)
        else:
            vars(module).pop(attribute, None)
            buffer_slots(module)[attribute] = None if values is None else values.to(device, copy=True)

    def snapshot_buffers(self) -> Callable[[], None]:
        """Return a function that restores the persistent buffers to the tensor objects and values of this moment."""
        modules = [(module, set(buffer_slots(module).keys())) for module in self.root.module.modules()]
        saved = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module, _ in modules
            for name, buffer in buffer_slots(module).items()
            if is_persistent(module, name)
        ]

        def restore() -> None:
            for module, names in modules:
                for name in set(buffer_slots(module).keys()) - names:
                    if is_persistent(module, name):
                        del buffer_slots(module)[name]
            for module, name, buffer, values in saved:
                buffer_slots(module)[name] = buffer
                if values is not None and buffer.shape == values.shape:
                    buffer.data.copy_(values)
                elif values is not None:  # the buffer was resized in place
                    buffer.data = values

        return restore

    @property
    def aliases(self) -> dict[str, str]:
        """A map from each further name of a tied parameter to its first name. The task's names are left out."""
        return {
            alias: param.name for param in self.params for alias in param.names[1:] if not self.belongs_to_task(alias)
        }

    def outermost(self) -> list[nn.Module]:
        """Return the modules of the model's units that lie in no other unit, or the model if it has no units."""
        paths = [unit.path for unit in self.units if not self.belongs_to_task(unit.path)]
        return [self._modules[path] for path in _outermost_paths(paths)] or [model_of(self.root.module)]

    def require_unchanged(self, thoroughly: bool) -> None:
        """Refuse a model in which a parameter was added, replaced or removed.

        Searching the model for new parameters is slow. Without `thoroughly`, the search is made only if some module has
        other children, or another number of parameters, than at the last search.
        """
        changed = [
            param.name for slots, name, tensor, param in self._slots if name not in slots or slots[name] is not tensor
        ]
        if thoroughly or self._structure != self._present_structure():
            modules = self.root.module.modules()
            self._tables = [(module_slots(module), parameter_slots(module)) for module in modules]
            known = {id(tensor) for _, _, tensor, _ in self._slots}
            changed += [name for name, tensor in self.root.module.named_parameters() if id(tensor) not in known]
            self._structure = None if changed else self._present_structure()
        if changed:
            raise Refusal(
                f"these parameters were added, replaced or removed during the run: {listing(dict.fromkeys(changed))}.",
                "They would be neither trained nor saved. Make all parameters in the model's constructor, and change "
                "their values in place.",
            )

    def _present_structure(self) -> list[Any]:
        """Return each module's children and its number of parameters."""
        return [(*children.values(), len(parameters)) for children, parameters in self._tables]

    def _mark_teachers(self) -> None:
        """Set `teacher` and `follows` for the parameters of each teacher."""
        originals = {param.name: param for param in self.model_params}
        for teacher in self.teachers:
            prefix = f"{teacher.path}."
            for param in self.params:
                if param.name.startswith(prefix):
                    param.teacher = teacher
                    param.follows = originals[param.name.removeprefix(prefix)] if teacher.follows_ema else None

    def _repeated_blocks(self) -> set[str]:
        """Return the paths of the repeated blocks of the model and of each teacher.

        The task's other modules are usually small, and are left to the root.
        """
        found = repeated_blocks(model_of(self.root.module))
        for teacher in self.teachers:
            found |= {f"{teacher.path}.{path}" for path in repeated_blocks(teacher.module)}
        return found

    def _paths_of_classes(self, names: list[str]) -> set[str]:
        """Return the paths of the modules that can be units, and whose class has one of these `names`."""
        classes = {path: type(module).__name__ for path, module in self._modules.items() if _can_be_unit(module)}
        for name in names:
            if name not in classes.values():
                hint = suggest(name, set(classes.values()))
                raise Refusal(f"engine.wrap names {name}, but the model has no such module with parameters.", hint)
        return {path for path, name in classes.items() if name in names and path}

    def _without_ties(self, paths: set[str]) -> set[str]:
        """Return `paths` without the units that share a parameter with another unit.

        A parameter can belong to one unit only, so a tied parameter moves out to a unit that encloses all its names.
        """
        kept = set(paths)
        for param in self.params:
            while len(owners := {_enclosing_path(name, kept) for name in param.names}) > 1:
                kept.remove(max(owners, key=len))
        if kept != paths:
            self.notes.append(f"not wrapped, as they share parameters with others: {listing(sorted(paths - kept))}")
        return kept


def _enclosing_path(name: str, paths: set[str]) -> str:
    """Return the longest of `paths` that is `name` or an ancestor of `name`, or "" if there is none."""
    while name and name not in paths:
        name = name.rpartition(".")[0]
    return name


def _outermost_paths(paths: list[str]) -> list[str]:
    candidates = set(paths)
    return [path for path in paths if not _enclosing_path(path.rpartition(".")[0], candidates)]


def _can_be_unit(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None


def repeated_blocks(model: nn.Module) -> set[str]:
    """Return the paths of the modules of `model` that are its units by default.

    The candidates are the children of every ModuleList, ModuleDict and Sequential. A candidate is chosen if another
    candidate has the same class, and no chosen module encloses it.

    The first attempt considers only candidates that have submodules and are not plain Sequentials. If it chooses
    nothing, the second also considers plain Sequentials. The third considers every candidate with a weight of two or
    more dimensions, such as a single Linear.
    """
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
        if paths := [path for path, module in candidates.items() if counts[type(module)] > 1]:
            return set(_outermost_paths(paths))
    return set()

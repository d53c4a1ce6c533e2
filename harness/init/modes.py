"""Which of a model's modules stay in eval mode while the model trains: frozen parts, and frozen norm layers."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from harness.compat.torch_names import NormBase
from harness.config.parse import matches
from harness.config.schema import TrainerConfig
from harness.engines.tree import base_of
from harness.errors import listing


def frozen_eval_modules(model: nn.Module) -> list[str]:
    """Return the paths of the submodules of `model` that the constructor has both frozen and put in eval mode.

    A teacher inside the model is an example. Submodules that have no parameters or buffers do not count.
    """
    return [
        f"{path}.{name}" if path else name
        for path, parent in model.named_modules()
        for name, child in parent.named_children()
        if parent.training
        and not child.training
        and [*child.parameters(), *child.buffers()]
        and not any(param.requires_grad for param in child.parameters())
    ]


def start_training(model: nn.Module, kept_in_eval: list[str]) -> None:
    """Put `model` in training mode, except for the modules at the paths `kept_in_eval`."""
    model.train()
    for path in kept_in_eval:
        model.get_submodule(path).eval()


class FrozenNorms:
    """Keeps the running statistics of frozen norm layers from being updated, by running those layers in eval mode.

    Args:
        tree: The model, or a ModuleTree.
        config: The `trainer` section. If `freeze_statistics` is null, statistics are held fixed only in the layers that
            the config freezes. The statistics of a layer that the user's code has frozen are then still updated, as in
            plain PyTorch.
        held_back: The names of the parameters that are frozen until their parameter group's `start_step`.

    Attributes:
        notes: Notes for the user on statistics that are still updated, or on a setting that has no effect.
    """

    def __init__(self, tree: nn.Module, config: TrainerConfig, held_back: Collection[str]) -> None:
        modules = dict(tree.named_modules())
        frozen_by_config = {*held_back, *base_of(tree)}
        # The layers whose statistics are held fixed while they are frozen. Each layer is paired with a list of
        # parameters, and counts as frozen whenever none of those parameters requires a gradient.
        self._layers: list[tuple[nn.Module, list[nn.Parameter]]] = []
        moving = []
        for name, layer in modules.items():
            if not (isinstance(layer, NormBase) and layer.track_running_stats):
                continue
            path = name
            # A layer with no parameters counts as frozen if the nearest enclosing module with parameters is frozen.
            while path and not list(modules[path].parameters()):
                path = path.rpartition(".")[0]
            params = dict(modules[path].named_parameters(path))
            keeps_statistics = config.freeze_statistics
            if keeps_statistics is None:
                keeps_statistics = any(key in frozen_by_config or matches(key, config.freeze) for key in params)
                if not keeps_statistics and _is_frozen(layer, params.values()):
                    moving.append(name)
            if keeps_statistics:
                self._layers.append((layer, list(params.values())))
        self.notes: list[str] = []
        if moving:
            self.notes.append(
                f"the running statistics of {listing(moving, 3)}, which your code has frozen, move as in plain "
                "PyTorch; trainer.freeze_statistics=true keeps them"
            )
        elif config.freeze_statistics and not self._layers:
            self.notes.append("trainer.freeze_statistics has no effect: no layer has running statistics")

    @property
    def has_layers(self) -> bool:
        """Whether any layer's statistics are to be held fixed while that layer is frozen."""
        return bool(self._layers)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Put the norm layers that are frozen at present in eval mode, for the duration of the block."""
        layers = [layer.eval() for layer, params in self._layers if _is_frozen(layer, params)]
        try:
            yield
        finally:
            for layer in layers:
                layer.train()


def _is_frozen(layer: nn.Module, params: Iterable[nn.Parameter]) -> bool:
    """Return whether the layer is in training mode although none of `params` trains."""
    return layer.training and not any(param.requires_grad for param in params)

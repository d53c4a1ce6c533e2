"""Which of a model's modules are in eval mode while it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from harness.compat.torch_names import NormBase
from harness.errors import listing


def built_frozen(model: nn.Module) -> list[str]:
    """The parts that the constructor has both frozen and put in eval mode, as it does with a teacher."""
    return [
        f"{path}.{name}" if path else name
        for path, parent in model.named_modules()
        for name, child in parent.named_children()
        if parent.training
        and not child.training
        and [*child.parameters(), *child.buffers()]
        and not any(it.requires_grad for it in child.parameters())
    ]


def start_training(model: nn.Module, kept_in_eval: list[str]) -> None:
    """Call the model's `train()`, and put these parts back."""
    model.train()
    for path in kept_in_eval:
        model.get_submodule(path).eval()


class FrozenNorms:
    """The layers with running statistics whose weights are frozen. `stills` is `trainer.freeze_statistics`."""

    def __init__(self, tree: nn.Module, stills: bool) -> None:
        self._stills, modules = stills, dict(tree.named_modules())
        self._layers: dict[str, tuple[nn.Module, list[nn.Parameter]]] = {}
        for name, layer in modules.items():
            if isinstance(layer, NormBase) and layer.track_running_stats:
                path = name
                while path and not list(modules[path].parameters()):  # one with no weights goes by what is around it
                    path = path.rpartition(".")[0]
                self._layers[name] = layer, list(modules[path].parameters())

    @property
    def notes(self) -> list[str]:
        """That their statistics move, if they do."""
        if self._stills:
            return [] if self._layers else ["trainer.freeze_statistics has no effect: no layer has running statistics"]
        if moving := list(self._frozen()):
            return [
                f"the running statistics of the frozen {listing(moving, 3)} still move, as in plain PyTorch; "
                "trainer.freeze_statistics=true keeps them"
            ]
        return []

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """With the switch on, the layers that are frozen now are in eval mode inside the block."""
        layers = [layer.eval() for layer in self._frozen().values()] if self._stills else []
        try:
            yield
        finally:
            for layer in layers:
                layer.train()

    def _frozen(self) -> dict[str, nn.Module]:
        return {
            name: layer
            for name, (layer, weights) in self._layers.items()
            if layer.training and not any(it.requires_grad for it in weights)
        }

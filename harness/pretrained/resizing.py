"""Fitting a file's token and position embeddings to a model with a larger vocabulary or another input size."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from harness.pretrained.lazy_tensors import DerivedSource, LazyTensor

_POSITIONS = re.compile(r"(^|[._])(wpe|positions|pos_?emb\w*|position(al)?_embeddings?)(\.weight)?$")
_PREFIX_TOKEN_LIMIT = 9  # at most 8 class, distillation and register tokens come before an image's patches
Resize = Callable[[Tensor], Tensor]


def with_embeddings_resized(
    source: DerivedSource, model: nn.Module, shapes: Mapping[str, torch.Size]
) -> tuple[DerivedSource, list[str]]:
    """Lazily resize the embeddings in `source` to the `shapes` that they have in `model`.

    Any other tensor keeps its shape, and is refused later if that shape does not fit the model.

    Returns:
        The tensors, and the names of those that are resized.
    """
    differing = {
        name: (source.shapes[name], new) for name, new in shapes.items() if source.shapes.get(name, new) != new
    }
    modules = dict(model.named_modules(remove_duplicate=False))
    # The old and the new size of each token embedding that has grown, such as (50257, 50260). Any tensor with one
    # dimension that has grown in just this way is extended too. That covers the head and its bias.
    vocabularies = {
        (old[0], new[0])
        for name, (old, new) in differing.items()
        if isinstance(modules.get(name.rpartition(".")[0]), nn.Embedding) and not _POSITIONS.search(name)
        if old[0] < new[0] and old[1:] == new[1:]
    }

    def compute(name: str, resize: Resize) -> Tensor:
        return resize(source.tensor(name).float())

    resized = {}
    for name, (old, new) in differing.items():
        if len(old) != len(new):
            continue
        dims = [dim for dim in range(len(new)) if old[dim] != new[dim]]
        resize: Resize | None = None
        if _POSITIONS.search(name):
            resize = _resize_for_positions(old, new, dims, _is_for_images(name, modules))
        elif len(dims) == 1 and (old[dims[0]], new[dims[0]]) in vocabularies:
            resize = partial(_with_mean_rows, dim=dims[0], size=new[dims[0]])
        if resize:
            resized[name] = LazyTensor(torch.empty(new, device="meta"), partial(compute, name, resize))
    return source.updated(resized), list(resized)


def _is_for_images(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Return whether the module that holds the position embedding `name` also cuts images into patches."""
    holder = modules.get(name.removesuffix(".weight").rpartition(".")[0])
    return holder is not None and any(
        isinstance(module, nn.Conv2d) or "patch" in path for path, module in holder.named_modules()
    )


def _resize_for_positions(old: torch.Size, new: torch.Size, dims: list[int], is_for_images: bool) -> Resize | None:
    """Return a function that resizes a position embedding from the `old` shape to the `new`. They differ in `dims`.

    Return None if the shapes differ in more than the number of positions, or if an image's patches form no square.
    """
    if len(new) == 4 and dims in ([2, 3], [1, 2]):  # the embedding is a 2D grid, with its channels first or last
        return partial(_resampled, size=[new[dim] for dim in dims], channel_dim=3 if dims[0] == 1 else 1)
    if len(new) > 3 or dims != [len(new) - 2]:
        return None
    if not is_for_images:  # for text, keep the learnt embeddings, and repeat them to fill the new positions
        return lambda values: values[..., torch.arange(new[-2]) % old[-2], :]
    for prefix in range(min(_PREFIX_TOKEN_LIMIT, old[-2], new[-2])):
        old_side, new_side = math.isqrt(old[-2] - prefix), math.isqrt(new[-2] - prefix)
        if (prefix + old_side**2, prefix + new_side**2) == (old[-2], new[-2]):
            return partial(_with_resampled_patches, prefix=prefix, old_side=old_side, new_side=new_side)
    return None


def _with_resampled_patches(values: Tensor, prefix: int, old_side: int, new_side: int) -> Tensor:
    """Keep the first `prefix` positions, and resample the others as a square grid."""
    grid = values[..., prefix:, :].reshape(-1, old_side, old_side, values.shape[-1])
    patches = _resampled(grid, [new_side, new_side], channel_dim=3).reshape(*values.shape[:-2], new_side**2, -1)
    return torch.cat([values[..., :prefix, :], patches], -2)


def _resampled(grid: Tensor, size: list[int], channel_dim: int) -> Tensor:
    """Resample a grid to `size`, bicubically and with antialiasing, as timm does."""
    resampled = nn.functional.interpolate(grid.movedim(channel_dim, 1), size, mode="bicubic", antialias=True)
    return resampled.movedim(1, channel_dim)


def _with_mean_rows(values: Tensor, dim: int, size: int) -> Tensor:
    """Extend `dim` to `size` with the mean of the old tokens' rows, which gives each new token an average logit."""
    return torch.cat([values, values.mean(dim, keepdim=True).repeat_interleave(size - values.shape[dim], dim)], dim)

"""Uses Pillow to draw the pictures that the loggers get. Each is a uint8 array of shape (height, width, 3)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor

_TILE, _CAPTION_HEIGHT = 96, 28  # in pixels: the side of an image in a grid, and the height of its two-line caption
_LARGE_TILE = 256  # the side of an image with boxes or a mask
_WIDTH = 1040  # the greatest width of a sheet of tiles
_COLOURS = np.array([ImageColor.getrgb(f"hsv({number * 137.5 % 360:.0f}, 85%, 95%)") for number in range(64)], np.uint8)
_MAX_CLASSES = 30  # in a confusion matrix


def is_image(value: object) -> bool:
    """Return whether `value` is a tensor of one grey or RGB image, with the channels first."""
    return isinstance(value, Tensor) and value.dim() == 3 and value.shape[0] in (1, 3)


def grid(images: Sequence[Tensor], captions: Sequence[str] | None = None) -> np.ndarray:
    """Draw the `images` in a grid, with their `captions` below them."""
    return sheet([_tile(image, _TILE) for image in images], captions)


def sheet(tiles: Sequence[Image.Image], captions: Sequence[str] | None = None) -> np.ndarray:
    """Arrange square `tiles` of one size in rows, with their `captions` below them."""
    side = tiles[0].width
    width, height = side + 2, side + 2 + (_CAPTION_HEIGHT if captions else 0)
    columns = min(len(tiles), 8, _WIDTH // width)
    page = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for index, tile in enumerate(tiles):
        x, y = index % columns * width, index // columns * height
        page.paste(tile, (x, y))
        if captions:
            ImageDraw.Draw(page).multiline_text((x + 2, y + side + 1), captions[index], "black", spacing=2)
    return np.asarray(page)


def with_boxes(image: Tensor, objects: Mapping[str, Any], classes: list[str]) -> Image.Image:
    """Return a tile of `image` on which the "boxes" of `objects` are drawn.

    Each box shows the class name for its entry in "labels", and its entry in "scores" if `objects` has scores. Labels
    count from 1, so the label 1 is the first of `classes`.
    """
    tile = _tile(image, _LARGE_TILE)
    draw, scale = ImageDraw.Draw(tile), _LARGE_TILE / torch.tensor(image.shape[:0:-1]).repeat(2)
    for place, (box, label) in enumerate(zip(objects["boxes"].cpu(), objects["labels"].tolist(), strict=True)):
        left, top, right, bottom = (box.float().nan_to_num() * scale).clamp(0, _LARGE_TILE - 1).tolist()
        colour = tuple(_COLOURS[label % len(_COLOURS)].tolist())
        text = shorten(classes[label - 1], 16) if 0 < label <= len(classes) else str(label)
        text += f" {objects['scores'][place]:.2f}" if "scores" in objects else ""
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=2)
        draw.rectangle(draw.textbbox((left + 2, top), text), colour)
        draw.text((left + 2, top), text, "black")
    return tile


def with_mask(image: Tensor, mask: Tensor, ignore_index: int) -> Image.Image:
    """Return a tile of `image`, tinted by the classes in `mask`.

    Class 0 has no tint. Pixels whose label is negative or is `ignore_index` are grey.
    """
    labels = mask.reshape(mask.shape[-2:]).cpu().long().numpy()
    labels = np.where(labels == ignore_index, -1, labels)
    colours = np.where((labels < 0)[..., None], np.uint8(128), _COLOURS[labels % len(_COLOURS)])
    tint = Image.fromarray(np.dstack([colours, np.where(labels == 0, 0, 150).astype(np.uint8)]))
    tint = tint.resize((_LARGE_TILE, _LARGE_TILE), Image.Resampling.NEAREST)
    return Image.alpha_composite(_tile(image, _LARGE_TILE).convert("RGBA"), tint).convert("RGB")


def _tile(image: Tensor, side: int) -> Image.Image:
    """Return the image as a square. Its values are stretched to the full range, which roughly undoes normalisation."""
    image = image.detach().cpu().float().nan_to_num()
    pixels = ((image - image.min()) / (image.max() - image.min() + 1e-9) * 255).byte().expand(3, -1, -1)
    resampling = Image.Resampling.NEAREST if image.shape[-1] <= side else Image.Resampling.BILINEAR
    return Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((side, side), resampling)


def confusion_matrix(labels: Tensor, predictions: Tensor, classes: list[str]) -> np.ndarray:
    """Draw the confusion matrix of the true `labels`, in rows, and the `predictions`, in columns.

    A cell is shaded by its fraction of its row's total. Of more than 30 `classes`, only the 30 with the most mistakes
    are shown.
    """
    is_known = (labels >= 0) & (labels < len(classes)) & (predictions < len(classes))
    labels, predictions = labels[is_known], predictions[is_known]
    mistakes = torch.bincount(labels[labels != predictions], minlength=len(classes))
    shown = sorted(mistakes.argsort(descending=True, stable=True)[:_MAX_CLASSES].tolist())
    cell, margin = 32, 110
    page = Image.new("RGB", (margin + cell * len(shown),) * 2, "white")
    names = Image.new("RGB", (margin, cell * len(shown)), "white")  # pasted twice: for the rows and for the columns
    draw = ImageDraw.Draw(page)
    for row, label in enumerate(shown):
        ImageDraw.Draw(names).text((4, row * cell + 10), shorten(classes[label], 17), "black")
        counts = torch.bincount(predictions[labels == label], minlength=len(classes))
        for column, count in enumerate(counts[shown].tolist()):
            darkness = (count / max(1, int(counts.sum()))) ** 0.5
            x, y = margin + column * cell, margin + row * cell
            colour = tuple(round(245 + (darkest - 245) * darkness) for darkest in (8, 69, 148))
            draw.rectangle((x, y, x + cell - 2, y + cell - 2), colour)
            draw.text((x + 3, y + 10), str(count or ""), "white" if darkness > 0.5 else "black")
    page.paste(names, (0, margin))
    page.paste(names.rotate(90, expand=True), (margin, 0))
    draw.multiline_text((4, margin - 36), "rows: true\ncolumns: predicted", "gray")
    return np.asarray(page)


def shorten(name: str, length: int) -> str:
    """Return `name` on one line, cut to `length` characters."""
    return " ".join(name.split())[:length]

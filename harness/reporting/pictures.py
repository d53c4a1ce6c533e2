"""Pictures for TensorBoard, drawn with Pillow."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

_TILE, _COLUMNS, _LINE = 96, 8, 12
_MOST_CLASSES = 30


def is_image(value: object) -> bool:
    """Whether the value is one grey or RGB picture, channels first."""
    return isinstance(value, Tensor) and value.dim() == 3 and value.shape[0] in (1, 3)


def grid(images: Sequence[Tensor], captions: Sequence[str] | None = None) -> np.ndarray:
    """Each image stretched to its own range, which undoes any normalisation well enough to look at."""
    height = _TILE + (2 * _LINE + 4 if captions else 0) + 2
    sheet = Image.new("RGB", (min(len(images), _COLUMNS) * (_TILE + 2), -(-len(images) // _COLUMNS) * height), "white")
    for place, image in enumerate(images):
        image = image.detach().float().nan_to_num()
        pixels = ((image - image.min()) / (image.max() - image.min() + 1e-9) * 255).byte().expand(3, -1, -1)
        x, y = place % _COLUMNS * (_TILE + 2), place // _COLUMNS * height
        tile = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
        sheet.paste(tile.resize((_TILE, _TILE), Image.Resampling.NEAREST), (x, y))
        if captions:
            ImageDraw.Draw(sheet).multiline_text((x + 2, y + _TILE + 1), captions[place], "black", spacing=2)
    return np.asarray(sheet)


def confusion(labels: Tensor, predictions: Tensor, classes: list[str]) -> np.ndarray:
    """True classes in rows, shaded by each row's shares. Of many classes, those most often mistaken."""
    known = (labels >= 0) & (labels < len(classes)) & (predictions < len(classes))
    labels, predictions = labels[known], predictions[known]
    mistakes = torch.bincount(labels[labels != predictions], minlength=len(classes))
    shown = sorted(mistakes.argsort(descending=True, stable=True)[:_MOST_CLASSES].tolist())
    cell, margin = 32, 110
    sheet = Image.new("RGB", (margin + cell * len(shown),) * 2, "white")
    names = Image.new("RGB", (margin, cell * len(shown)), "white")
    draw = ImageDraw.Draw(sheet)
    for row, label in enumerate(shown):
        ImageDraw.Draw(names).text((4, row * cell + 10), short(classes[label], 17), "black")
        counts = torch.bincount(predictions[labels == label], minlength=len(classes))
        for column, count in enumerate(counts[shown].tolist()):
            share = (count / max(1, int(counts.sum()))) ** 0.5
            x, y = margin + column * cell, margin + row * cell
            colour = tuple(round(245 + (dark - 245) * share) for dark in (8, 69, 148))
            draw.rectangle((x, y, x + cell - 2, y + cell - 2), colour)
            draw.text((x + 3, y + 10), str(count or ""), "white" if share > 0.5 else "black")
    sheet.paste(names, (0, margin))
    sheet.paste(names.rotate(90, expand=True), (margin, 0))
    draw.multiline_text((4, margin - 36), "rows: true\ncolumns: predicted", "gray")
    return np.asarray(sheet)


def short(name: str, length: int) -> str:
    """The name on one line, cut to a length."""
    return " ".join(name.split())[:length]

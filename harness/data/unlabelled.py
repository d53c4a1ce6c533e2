"""What `harness predict` reads: images or a table with no labels, prepared as the run's validation data was."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.transforms import v2

from harness.config import targets
from harness.config.images import TARGETS, USUAL_RESIZING
from harness.config.schema import Spec
from harness.data import builtin, mixture, published, text_table
from harness.data.augment import Pipeline
from harness.data.formats import image_files, locations, tables, text_files
from harness.data.image_folder import Decoder, ImageFolder, without_damaged
from harness.errors import Refusal, listing
from harness.pulse import heartbeat

_AS_A_DATASET = "Give a dataset of your own: input._target_=MODULE.CLASS, and its arguments as input.NAME=VALUE."


def spec_for(source: Any, data: Spec) -> tuple[Spec, Any]:
    """The spec of the dataset that `input` means, and its collate function. `data` is the run's section."""
    if targets.is_spec(source):
        return source, data.get("collate")
    known: Any = next((it for key in ("val", "test", "train") if targets.is_spec(it := data.get(key))), {})
    if known.get("_target_") == mixture.TARGET:  # prepared as its first source is
        name, first = next(iter(mixture.checked(known["sources"]).items()))
        known = mixture.spec_of(name, first, "train" if "train" in first else "val", known)
    kind, path = str(known.get("_target_")).removeprefix("harness.data."), Path(source)
    if not path.exists():
        raise Refusal(f"input is {source}, but there is no such file or folder.", _AS_A_DATASET)
    own = {
        key: known[key]
        for key in ("size", "mean", "std", "skip_damaged", "pixel_range", *USUAL_RESIZING)
        if key in known
    }
    reads_files = known.get("_target_") in TARGETS and not known.get("transform")
    names = map(Path, image_files.walk(path)) if path.is_dir() else [path]
    if reads_files and any(text_files.suffix(it) in locations.SHARDS for it in names):
        own["image_column"] = known.get("image_column")
        return {"_target_": "harness.data.image_shards.unlabelled", "path": _literal(source), **own}, None
    if (path.is_dir() and not kind.startswith("text_")) or image_files.is_image(path.name):
        if not reads_files and kind not in ("builtin.digits", "published.fashion_mnist", "published.cifar10"):
            raise Refusal(
                "the run's data was not read from images by the harness, which cannot prepare them alike.",
                _AS_A_DATASET,
            )
        return {
            "_target_": f"{__name__}.images",
            "path": _literal(source),
            "like": "image_folder" if reads_files else kind.rpartition(".")[2],
            **own,
        }, None
    if kind == "text_pairs.text_pairs":
        keys = ("tokenizer", "source_column", "prefix", "max_length", "encoding", "quoted")
        own = {key: known[key] for key in keys if key in known}
        return {"_target_": "harness.data.text_pairs.sources", "path": _literal(source), **own}, None
    if kind != "text_table.text_table":
        raise Refusal(f"{source} is no image, and the run was not trained on a table.", _AS_A_DATASET)
    own = {key: known[key] for key in ("tokenizer", "text_column", "max_length", "encoding", "quoted") if key in known}
    return {"_target_": f"{__name__}.table", "path": _literal(source), **own}, None


class _Images(ImageFolder):
    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        return super().__getitem__(index)[0]


def images(
    path: str,
    like: str,
    size: int | None = None,
    mean: Any = None,
    std: Any = None,
    skip_damaged: bool = False,
    **resizing: Any,
) -> ImageFolder:
    """All images in a folder and below it, in the order of their names; or one image. `like` names the run's data."""
    paths: list[str] = []
    others: list[str] = []
    for file in image_files.walk(Path(path)) if Path(path).is_dir() else [path]:
        heartbeat()
        (paths if image_files.is_image(file) else others).append(file)
    notes = [f"ignored {len(others)} file(s) that are not images: {listing(others, 3)}"] if others else []
    paths = without_damaged(paths, path, notes) if skip_damaged else paths
    if not paths:
        raise Refusal(f"{path} holds no image that can be read.")
    if like != "image_folder":
        usual, mean, std = builtin.DIGITS if like == "digits" else published.STATISTICS[like]
        size = size or usual
    decoder = Decoder(size or "auto", mean or "auto", std or "auto", **resizing)
    if like in ("digits", "fashion_mnist"):
        decoder.pipeline = _Grey(size or 0, "none", mean, std)
    dataset = _Images([(it, "") for it in paths], [""], decoder)
    dataset.notes = notes
    return dataset


class _Grey(Pipeline):
    def __call__(self, image: Any) -> Tensor:
        return super().__call__(v2.functional.rgb_to_grayscale(image))


class _Texts(text_table.TextTable):
    def collate(self, samples: list[tuple[list[str], int]]) -> Any:
        return super().collate(samples)[0]


def table(
    path: str,
    tokenizer: str | None,
    text_column: str | list[str] = "text",
    max_length: int = 256,
    encoding: str | None = None,
    quoted: bool | None = None,
) -> text_table.TextTable:
    """Every row's text, or pair of texts. Any other columns are passed over."""
    files, notes = locations.find_files(path, "input", tables.SUFFIXES)
    with text_files.noting(notes):
        texts = [own for file in files for _, own in text_table.read_rows(file, text_column, [], encoding, quoted)]
    dataset = _Texts(texts, [0] * len(texts), [""], text_table.padding_tokenizer(tokenizer), max_length)
    dataset.notes = notes
    return dataset


def _literal(text: str) -> str:
    """So that Hydra does not take a part of a file's name for a reference."""
    return text.replace("${", r"\${")

"""The input of `harness predict`: files without labels, preprocessed like the run's validation data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.transforms import v2

from harness.config import targets
from harness.config.images import DEFAULT_RESIZING, TARGETS
from harness.config.schema import Spec
from harness.data import builtin, image_shards, mixture, published, text_pairs, text_table, tokenizers
from harness.data.augment import Pipeline
from harness.data.formats import image_files, locations, tables, text_files
from harness.data.image_folder import Decoder, ImageFolder, without_damaged
from harness.errors import Refusal, listing

_CURE = "Give a dataset of your own: input._target_=MODULE.CLASS, and its arguments as input.NAME=VALUE."
# The settings that the input takes over from the run's data.
_IMAGE_KEYS = ("size", "mean", "std", "skip_damaged", "pixel_range", "val_transform", *DEFAULT_RESIZING)
_ANNOTATED_KEYS = ("size", "mean", "std", "squash", "pixel_range", "val_transform")
_TABLE_KEYS = ("tokenizer", "max_length", "encoding", "quoted", "text_column", "source_column", "prefix")
_PROMPT_KEYS = ("tokenizer", "bos", "chat_template", "text_field", "encoding")
# Some datasets come with a reader for unlabelled input. This maps the `_target_` of such a dataset to the `_target_` of
# its reader, and to the settings that the reader takes over from the run. All targets lie under `harness.data`.
_OWN_INPUTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "coco.coco": ("coco.unlabelled", (*_ANNOTATED_KEYS, "root", "val_root")),
    "mask_folder.mask_folder": ("mask_folder.UnmaskedImages", _ANNOTATED_KEYS),
    "tagged_text.tagged_text": ("tagged_text.unlabelled", ("tokenizer", "words_column", "encoding")),
    "squad.squad": ("squad.unlabelled", ("tokenizer", "max_length", "stride", "encoding")),
    "audio_table.audio_table": ("audio_table.unlabelled", ("tokenizer", "language", "audio_column", "encoding")),
}


def spec_for(source: Any, data: Spec) -> tuple[Spec, Any]:
    """Return `(spec, collate)` for the dataset to predict on.

    `spec` is a dict with the dataset's `_target_` and its arguments. `collate` is None if the dataset has a `collate`
    method or needs none.

    Args:
        source: The setting `input`: a path, or the spec of a dataset of the user's own.
        data: The run's config section `data`, which says how the input is to be prepared.

    Raises:
        Refusal: The path does not exist, or the harness cannot prepare it as the run's data was prepared.
    """
    if targets.is_spec(source):
        return source, data.get("collate")
    run_spec: Any = next((data[key] for key in ("val", "test", "train") if targets.is_spec(data.get(key))), {})
    if run_spec.get("_target_") == mixture.TARGET:
        run_spec = mixture.spec_for_prediction(run_spec)

    def input_spec(target: str, keys: Iterable[str], **extra: Any) -> tuple[Spec, None]:
        settings = {key: run_spec[key] for key in keys if key in run_spec}
        literal_path = source.replace("${", r"\${")  # Hydra would read a `${` in the name as an interpolation.
        return {"_target_": f"harness.data.{target}", "path": literal_path, **settings, **extra}, None

    path = Path(source)
    if not path.exists():
        raise Refusal(f"input is {source}, but there is no such file or folder.", _CURE)
    kind = str(run_spec.get("_target_")).removeprefix("harness.data.")
    if kind in _OWN_INPUTS:
        return input_spec(*_OWN_INPUTS[kind])
    has_records = kind.startswith("image_shards.") and image_shards.makes_samples(run_spec.get("transform"))
    used_decoder = run_spec.get("_target_") in TARGETS and not has_records
    if used_decoder and _holds_shards(source):
        return input_spec("image_shards.unlabelled", _IMAGE_KEYS, image_column=run_spec.get("image_column"))
    if kind in ("chat.chat", "chat.datasets.chat", "text.text", "text.python_manual"):
        return input_spec("prompts.PromptFile", _PROMPT_KEYS, is_chat=kind.startswith("chat."))
    if (path.is_dir() and not kind.startswith("text_")) or image_files.is_image(path.name):
        if used_decoder:
            return input_spec("unlabelled.images", _IMAGE_KEYS, like="image_folder")
        if kind in ("builtin.digits", "published.fashion_mnist", "published.cifar10"):
            return input_spec("unlabelled.images", _IMAGE_KEYS, like=kind.rpartition(".")[2])
        raise Refusal("the harness cannot prepare images, since it did not read the run's own data from images.", _CURE)
    if kind in ("text_pairs.text_pairs", "text_table.text_table"):
        return input_spec("unlabelled.table", _TABLE_KEYS, like=kind.rpartition(".")[2])
    raise Refusal(f"the harness cannot prepare {source} as the run's own data was prepared.", _CURE)


def _holds_shards(path: str) -> bool:
    """Return whether the images at `path` are in tar or Parquet files, and are not files of their own.

    A folder may have both kinds of files, such as images with a table of metadata. The more numerous kind decides.
    """
    images, others = image_files.partition(image_files.files_at(path))
    shards = [file for file in others if text_files.suffix(Path(file)) in locations.SHARD_SUFFIXES]
    return bool(shards) and len(shards) >= len(images)


def images(path: str, like: str, skip_damaged: bool = False, **preparing: Any) -> ImageFolder:
    """Return the image at `path`, or all images below that folder in the order of their names.

    `like` names the run's data: "image_folder", or a built-in dataset such as "cifar10". For a built-in dataset, the
    images get its size, its normalisation and its number of channels. `preparing` are the arguments of `Decoder`. With
    `skip_damaged`, images that do not decode are left out. Raises `Refusal` if there is no image.
    """
    paths, ignored = image_files.partition(image_files.files_at(path))
    notes = [f"ignored {len(ignored)} file(s) that are not images: {listing(ignored, 3)}"] if ignored else []
    files = [(file, "") for file in paths]  # `ImageFolder` needs a class. `_UnlabelledImages` drops it again.
    if skip_damaged:
        files = without_damaged(files, path, notes, "image(s)")
    if not files:
        raise Refusal(f"{path} holds no image that can be read.")
    if like != "image_folder":
        size, mean, std = builtin.DIGITS_STATISTICS if like == "digits" else published.STATISTICS[like]
        preparing = {"size": size, "mean": mean, "std": std} | preparing
    decoder = Decoder(**preparing)
    if like in ("digits", "fashion_mnist"):
        decoder.pipeline = _GreyPipeline(augment="none", **preparing)
    return _UnlabelledImages(files, [""], decoder, notes)


def table(path: str, like: str, tokenizer: str | None, max_length: int = 256, **settings: Any) -> Any:
    """Return the input texts of every row of the table at `path`, with no labels or targets. Other columns are ignored.

    `like` names the run's data: "text_table" or "text_pairs". `tokenizer`, `max_length` and `settings` are arguments of
    the function with that name.
    """
    files, notes = locations.find_files(path, "input", tables.SUFFIXES)
    reading = settings.get("encoding"), settings.get("quoted")
    if like == "text_pairs":
        columns = [settings.get("source_column", "source")]
        pairs = [(texts[0], None) for file in files for texts in text_pairs.read_texts(file, columns, *reading)]
        return text_pairs.TextPairs(pairs, tokenizer, settings.get("prefix"), (max_length, 2), notes)
    column = settings.get("text_column", "text")
    texts = [cells for file in files for _, cells in text_table.read_rows(file, column, [], *reading)]
    padder = tokenizers.load_padding_tokenizer(tokenizer, "text_table")
    return _UnlabelledTexts(texts, [0] * len(texts), [""], padder, max_length, notes)


class _UnlabelledImages(ImageFolder):
    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        return super().__getitem__(index)[0]


class _UnlabelledTexts(text_table.TextTable):
    def collate(self, samples: list[tuple[list[str], int]]) -> Any:
        return super().collate(samples)[0]


class _GreyPipeline(Pipeline):
    def __call__(self, image: Any) -> Tensor:
        return super().__call__(v2.functional.rgb_to_grayscale(image))

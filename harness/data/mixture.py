"""`data=mixture`: builds the datasets that `data.sources` lists, and each source's validation set.

A source is given in one of two ways. A source with a path is read as one of the harness's *kinds* of data, such as text
or image_folder. A source with a dataset of the user's own has *specs* under `train` and `val`. A spec is a dict with a
`_target_` and its arguments. `loading.mixing` does the mixing itself.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from harness.config import targets
from harness.config.schema import Spec
from harness.data import image_shards
from harness.data.chat import datasets as chats
from harness.data.formats import image_files, locations, records, tar_files, text_files
from harness.data.loading import splits
from harness.data.loading.mixing import Mixture, check_weight, shared_classes
from harness.data.text import SUFFIXES, TokenWindows
from harness.errors import Refusal, listing, suggest

TARGET = f"{__name__}.mixture"
_TARGET_OF_KIND = {
    "text": "harness.data.text.text",
    "chat": "harness.data.chat.chat",
    "text_table": "harness.data.text_table.text_table",
    "text_pairs": "harness.data.text_pairs.text_pairs",
    "image_folder": "harness.data.image_folder.image_folder",
    "image_table": "harness.data.image_shards.image_table",
    "webdataset": "harness.data.image_shards.webdataset",
}
_PATH_KEYS = ("path", "root", "train_path")  # A source may give its path under any of these.
_PATH_ARGUMENT = {"image_folder": "root", "text_table": "train_path", "text_pairs": "train_path"}  # otherwise "path"
_OF_THE_SPLITS = ("weight", "train", "val", "val_path", "val_fraction")
_TRAINING_ONLY = ("augment", "mixup", "cutmix")
_CHAT_FIELDS = {"messages", "conversations", "conversation", "prompt", "instruction", "chosen"}


def mixture(sources: Any, split: str, only: str | None = None, classes: list[str] | None = None, **shared: Any) -> Any:
    """Return the training mixture, or the validation set of one source. docs/corpora.md describes the settings.

    Args:
        sources: `data.sources`: each source's path or specs, weight and settings, by name.
        split: "train" for the mixture. Any other value asks for the validation set of the source `only`.
        only: The name of the source to validate on.
        classes: The training mixture's class names, by which a validation set numbers its labels.
        **shared: Settings for all sources. A `path` or a `root` among them, as from data.test.path=PATH, is a special
            case: the result is then no mixture, but one dataset of the files at that path. Those files are read with
            the first source's kind and settings.

    Raises:
        Refusal: A source is invalid, or the sources cannot be mixed.
    """
    sources = checked_sources(sources)
    if own_path := {key: shared.pop(key) for key in ("path", "root") if key in shared}:
        first = next(iter(sources.values()))
        reading = {key: value for key, value in first.items() if key not in (*_PATH_KEYS, *_OF_THE_SPLITS)}
        return _build(source_spec("test", own_path | reading, "val", shared), classes)
    if split != "train":
        if only is None:
            raise Refusal("a mixture is validated source by source.", "Give this set a path, or a _target_ of its own.")
        return _build(source_spec(only, sources[only], "val", shared), classes)
    weights = {name: source["weight"] for name, source in sources.items() if source["weight"]}
    specs = {name: source_spec(name, sources[name], "train", shared) for name in weights}
    datasets = {name: _build(spec, None) for name, spec in specs.items()}
    classes = shared_classes(list(datasets.values()))
    # A source whose classes differ from the mixture's is built again, so that its labels get the mixture's numbers.
    for name, spec in specs.items():
        if splits.classes_of(datasets[name]) != classes:
            datasets[name] = _build(spec, classes)
    texts = {name for name, dataset in datasets.items() if type(dataset) is TokenWindows}
    if texts == datasets.keys() and len({datasets[name].tokens_per_sample for name in texts}) > 1:
        raise Refusal("the mixture's texts have different values of seq_len.", "Set one for all, as data.seq_len.")
    from_paths = {name for name in datasets if "train" not in sources[name]}
    language_model_data = TokenWindows | chats.Conversations | chats.PackedConversations
    if all(isinstance(dataset, language_model_data) for dataset in datasets.values()):
        datasets = chats.in_one_format(datasets)
    elif from_paths & texts and from_paths - texts:
        raise Refusal(f"the sources {listing(datasets)} are of different kinds.", "Set data.sources.NAME.data=KIND.")
    return Mixture(datasets, weights)


def validation_sets(spec: Any) -> dict[str, tuple[Spec, float]] | None:
    """Return the spec and the weight of each source's validation set, by the source's name.

    Returns None if `spec` does not describe a mixture.
    """
    if not (targets.is_spec(spec) and spec["_target_"] == TARGET):
        return None
    return {
        name: (dict(spec) | {"only": name}, source["weight"])
        for name, source in checked_sources(spec.get("sources")).items()
        if source.get("val", "train" not in source)  # By default, only a source with a path is validated.
    }


def spec_for_prediction(spec: Spec) -> Spec:
    """Return the spec of one source of the mixture `spec`. `harness predict` prepares its input as that source does.

    The first source is chosen, unless that source is plain text and a later one has conversations. A model that has
    trained on conversations must get its prompts through the chat template.
    """
    specs = (
        source_spec(name, source, "train" if "train" in source else "val", spec)
        for name, source in checked_sources(spec["sources"]).items()
    )
    first = next(specs)
    if first["_target_"] != _TARGET_OF_KIND["text"]:
        return first
    return next((later for later in specs if later["_target_"] == _TARGET_OF_KIND["chat"]), first)


def checked_sources(sources: Any) -> dict[str, dict[str, Any]]:
    """Return the entries of `sources` that are not null, each with its weight. Raises `Refusal` if one is invalid."""
    if not (isinstance(sources, Mapping) and any(sources.values())):
        raise Refusal("data.sources names no source.", "Add data.sources.NAME.path=PATH data.sources.NAME.weight=1.")
    present = {str(name): source for name, source in sources.items() if source is not None}
    for name, source in present.items():
        if not re.fullmatch(r"\w[\w-]*", name):
            raise Refusal(f"data.sources has the name {name!r}.", "Keep to letters, digits, _ and -.")
        if not (isinstance(source, Mapping) and {*_PATH_KEYS, "train"} & source.keys()):
            raise Refusal(f"data.sources.{name} names no data.", "Give it a path; or train and val, each a _target_.")
        present[name] = {"weight": 1.0, **source}
        check_weight(name, present[name]["weight"])
    return present


def source_spec(name: str, source: Mapping[str, Any], split: str, shared: Mapping[str, Any]) -> Spec:
    """Return the spec that builds one split of one source.

    Args:
        name: The source's name, for messages.
        source: Its entry in `data.sources`.
        split: "train" or "val".
        shared: The settings for all sources. The spec gets each of these settings that the source's kind accepts,
            unless the source sets it too.

    Raises:
        Refusal: The source's kind is unknown, or it has a setting that its kind does not accept.
    """
    settings = {key: value for key, value in source.items() if key not in ("weight", "data")}
    if "train" in settings:
        for key, spec in settings.items():
            if key not in ("train", "val") or not (spec is None or targets.is_spec(spec)):
                raise Refusal(
                    f"data.sources.{name} names its own dataset under train, so its {key} is invalid.",
                    "Give this source only train and val, each with a _target_, and a weight.",
                )
        return settings[split]
    is_validated = settings.pop("val", True)
    if not isinstance(is_validated, bool):
        raise Refusal(f"data.sources.{name}.val must be true or false.", "Name its validation files as val_path.")
    if not is_validated:
        # The datasets refuse a `val_fraction` of 0, so hold out as few samples as they allow.
        settings["val_fraction"] = 1e-9
    path = settings.pop(next(key for key in _PATH_KEYS if key in settings))
    kind = source.get("data") or _infer_kind(path, name, settings)
    if kind not in _TARGET_OF_KIND:
        raise Refusal(f"data.sources.{name}.data cannot be {kind!r}.", suggest(str(kind), _TARGET_OF_KIND))
    accepted = _accepted_settings(kind)
    for key in settings:
        if key not in accepted:
            cure = suggest(key, {*accepted, "weight"})
            raise Refusal(f"data.sources.{name}.{key} is not a setting of data={kind}.", cure)
    if split != "train":
        accepted.difference_update(_TRAINING_ONLY)
    # Supply the arguments for which the dataset's function has no default.
    required: dict[str, Any] = {"seq_len": 256} if kind == "text" else {"tokenizer": None}
    given = required | {key: value for key, value in shared.items() if value is not None} | settings
    arguments = {key: value for key, value in given.items() if key in accepted}
    if kind == "webdataset":
        arguments["tokenizer"] = arguments["tokenizer"] or "bytes"
    return {"_target_": _TARGET_OF_KIND[kind], "split": split, _PATH_ARGUMENT.get(kind, "path"): path, **arguments}


def _build(spec: Spec, classes: list[str] | None) -> Any:
    extra = {"classes": classes} if classes and targets.accepts(spec, "classes") else {}
    if spec["_target_"] not in _TARGET_OF_KIND.values():
        return targets.factory(spec)(**extra)
    # The spec's values are resolved already. Call the target without Hydra, which would take a `${` in a value, such as
    # a file name, for an interpolation.
    arguments: Spec = spec | extra
    return targets.locate(arguments.pop("_target_"), "data")(**arguments)


def _accepted_settings(kind: str) -> set[str]:
    names = set(inspect.signature(targets.locate(_TARGET_OF_KIND[kind], "data")).parameters)
    if "options" in names:
        names |= image_shards.OPTIONS
    return names - {"options", "split", "classes"}


def _infer_kind(path: Any, name: str, settings: Mapping[str, Any]) -> str:
    """Infer a source's kind of data from its settings, its files' names, and the fields of its first record."""
    if "label_column" in settings and "text_column" in settings:
        return "text_table"
    suffixes = (*SUFFIXES, ".csv", ".tsv", *image_files.formats_by_suffix())
    files, _ = locations.find_files(path, f"data.sources.{name}.path", suffixes)
    if sum(image_files.is_image(file.name) for file in files) > len(files) / 2:
        return "image_folder"
    tar_shards = [file for file in files if text_files.suffix(file) in tar_files.SUFFIXES]
    first = (tar_shards or files)[0]
    if text_files.suffix(first) in (".csv", ".tsv"):
        raise Refusal(f"{first} may be any kind of table.", f"Set data.sources.{name}.data=text_table, or another.")
    record = image_shards.first_record(first) if records.holds_records(first) else {}
    has_image = image_shards.has_image(record, settings.get("image_column"))
    if has_image or image_shards.makes_samples(settings.get("transform")):
        return "webdataset" if tar_shards else "image_table"
    fields = set(map(text_files.normalize_name, record))
    if "text_field" in settings or ("text" in fields and "messages" not in fields):
        return "text"
    if fields & _CHAT_FIELDS:
        return "chat"
    return "text_pairs" if {"source", "target"} <= fields else "text"

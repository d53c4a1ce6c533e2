"""`data=mixture`: from `data.sources` to the datasets that are mixed, and to each one's validation set."""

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
from harness.data.text import SUFFIXES, Sequences
from harness.errors import Refusal, listing, suggest

TARGET = f"{__name__}.mixture"
_KINDS = {
    "text": "harness.data.text.text",
    "chat": "harness.data.chat.chat",
    "text_table": "harness.data.text_table.text_table",
    "text_pairs": "harness.data.text_pairs.text_pairs",
    "image_folder": "harness.data.image_folder.image_folder",
    "image_table": "harness.data.image_shards.image_table",
    "webdataset": "harness.data.image_shards.webdataset",
}
_FIRST_ARGUMENT = {"image_folder": "root", "text_table": "train_path", "text_pairs": "train_path"}
_FOR_TRAINING = ("augment", "mixup", "cutmix")
_SIGNS = {
    "chat": ({"messages"}, {"conversations"}, {"conversation"}, {"prompt"}, {"instruction"}, {"chosen"}),
    "text_pairs": ({"source", "target"},),
}


def mixture(sources: Any, split: str, only: str | None = None, classes: list[str] | None = None, **shared: Any) -> Any:
    """The training mixture; or the validation set of `only` one source. docs/corpora.md describes the arguments."""
    if own := {key: shared.pop(key) for key in ("path", "root") if key in shared}:  # data.test.path=..., or the like
        first = next(iter(checked(sources).values()))
        reading = {key: it for key, it in first.items() if key == "data" or key.endswith(("_field", "_column"))}
        return _built(spec_of("test", own | reading, "val", shared), classes)
    sources = checked(sources)
    if split != "train":
        if only is None:
            raise Refusal("a mixture is validated source by source.", "Give this set a path, or a _target_ of its own.")
        return _built(spec_of(only, sources[only], "val", shared), classes)
    weights = {name: source.get("weight", 1.0) for name, source in sources.items()}
    specs = {name: spec_of(name, source, "train", shared) for name, source in sources.items() if weights[name]}
    datasets = {name: _built(spec, None) for name, spec in specs.items()}
    classes = shared_classes([splits.classes_of(it) for it in datasets.values()])
    for name in (name for name, it in datasets.items() if splits.classes_of(it) != classes):
        datasets[name] = _built(specs[name], classes)
    if (
        all(type(it) is Sequences for it in datasets.values())
        and len({it.tokens_per_sample for it in datasets.values()}) > 1
    ):
        raise Refusal("the mixture's texts have different values of seq_len.", "Set one for all, as data.seq_len.")
    if all(isinstance(it, Sequences | chats.Conversations | chats.PackedConversations) for it in datasets.values()):
        datasets = chats.in_one_form(datasets)
    elif len({type(it) is Sequences for name, it in datasets.items() if "train" not in sources[name]}) > 1:
        raise Refusal(f"the sources {listing(datasets)} are of different kinds.", "Set data.sources.NAME.data=KIND.")
    return Mixture(datasets, {name: weights[name] for name in datasets})


def validation_sets(spec: Any) -> dict[str, tuple[Spec, float]] | None:
    """If the spec is a mixture's: by name, each source's validation set and its weight."""
    if not (targets.is_spec(spec) and spec["_target_"] == TARGET):
        return None
    return {
        name: (dict(spec) | {"only": name}, source.get("weight", 1.0))
        for name, source in checked(spec.get("sources")).items()
        if source.get("val", "train" not in source)
    }


def checked(sources: Any) -> dict[str, dict[str, Any]]:
    """The entries of `data.sources` that are not null."""
    if not (isinstance(sources, Mapping) and any(sources.values())):
        raise Refusal("data.sources names no source.", "Add data.sources.NAME.path=PATH data.sources.NAME.weight=1.")
    found = {str(name): source for name, source in sources.items() if source is not None}
    for name, source in found.items():
        if not re.fullmatch(r"\w[\w-]*", name):
            raise Refusal(f"data.sources has the name {name!r}.", "Keep to letters, digits, _ and -.")
        if not (isinstance(source, Mapping) and {"path", "root", "train_path", "train"} & source.keys()):
            raise Refusal(f"data.sources.{name} names no data.", "Give it a path; or train and val, each a _target_.")
        check_weight(name, source.get("weight", 1.0))
    return found


def spec_of(name: str, source: Mapping[str, Any], split: str, shared: Mapping[str, Any]) -> Spec:
    """The spec of one source's split. It has those of the `shared` settings that its kind takes."""
    own = {key: it for key, it in source.items() if key not in ("weight", "data")}
    if "train" in own:
        if not all(key in ("train", "val") and (it is None or targets.is_spec(it)) for key, it in own.items()):
            raise Refusal(f"data.sources.{name} has a dataset of its own.", "Give it only train, val and weight.")
        return own[split]
    if not isinstance(validates := own.pop("val", True), bool):
        raise Refusal(f"data.sources.{name}.val must be true or false.", "Name its validation files as val_path.")
    own |= {} if validates else {"val_fraction": 1e-9}  # as little as can be
    place = next(own.pop(key) for key in ("path", "root", "train_path") if key in own)
    kind = source.get("data") or _kind_of(place, name, own)
    if kind not in _KINDS:
        raise Refusal(f"data.sources.{name}.data cannot be {kind!r}.", suggest(str(kind), _KINDS))
    taken = _arguments_of(kind)
    for key in own.keys() - taken:
        raise Refusal(f"data.sources.{name}.{key} is not a setting of data={kind}.", suggest(key, {*taken, "weight"}))
    usual: dict[str, Any] = {"seq_len": 256} if kind == "text" else {"tokenizer": None}
    given = usual | {key: it for key, it in shared.items() if it is not None} | own
    arguments = {
        key: it for key, it in given.items() if key in taken and (split == "train" or key not in _FOR_TRAINING)
    }
    if kind == "webdataset":
        arguments["tokenizer"] = arguments["tokenizer"] or "bytes"
    return {"_target_": _KINDS[kind], "split": split, _FIRST_ARGUMENT.get(kind, "path"): place, **arguments}


def _built(spec: Spec, classes: list[str] | None) -> Any:
    extra = {"classes": classes} if classes and targets.accepts(spec, "classes") else {}
    if spec["_target_"] not in _KINDS.values():
        return targets.factory(spec)(**extra)
    arguments = {key: it for key, it in spec.items() if key != "_target_"}  # resolved already: `${` in them is text
    return targets.locate(spec["_target_"], "data")(**arguments, **extra)


def _arguments_of(kind: str) -> set[str]:
    own = set(inspect.signature(targets.locate(_KINDS[kind], "data")).parameters)
    return (own | (image_shards.OPTIONS if "options" in own else set())) - {"options", "split", "classes"}


def _kind_of(place: Any, name: str, own: Mapping[str, Any]) -> str:
    """By the files' names, and the fields of their first record."""
    if "label_column" in own and "text_column" in own:
        return "text_table"
    suffixes = (*SUFFIXES, ".csv", ".tsv", *image_files.suffixes())
    files = locations.find_files(place, f"data.sources.{name}.path", suffixes)[0]
    if sum(image_files.is_image(it.name) for it in files) > len(files) / 2:
        return "image_folder"
    first = next((it for it in files if text_files.suffix(it) in tar_files.SUFFIXES), files[0])
    if text_files.suffix(first) in (".csv", ".tsv"):
        raise Refusal(f"{first} may be any kind of table.", f"Set data.sources.{name}.data=text_table, or another.")
    record = image_shards.first_record(first) if records.holds_records(first) else {}
    if "transform" in own or image_shards.has_image(record, own.get("image_column")):
        return "webdataset" if text_files.suffix(first) in tar_files.SUFFIXES else "image_table"
    fields = set(map(text_files.plain_name, record))
    if "text_field" in own or ("text" in fields and "messages" not in fields):
        return "text"
    return next((kind for kind, signs in _SIGNS.items() if any(sign <= fields for sign in signs)), "text")

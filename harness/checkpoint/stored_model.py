"""A checkpoint's model as plain PyTorch would have it: under its state dict's keys, and with LoRA merged in."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import checksums, conversions, dependencies, description, foreign, hub
from harness.checkpoint import manifest as manifests
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.naming import Naming, added_entries
from harness.checkpoint.source import Source
from harness.errors import Refusal

_ADAPTER = re.compile(r"(.+)\.lora_(embedding_)?([AB])\.default(?:\.weight)?")


def without_adapter(name: str) -> str:
    """A tensor's name as it was before peft wrapped its layer."""
    return re.sub(r"(^|\.)base_layer\.", r"\1", name)


def manifest_of(source: Source) -> Manifest | None:
    """None unless the source is one of our checkpoints."""
    is_ours = isinstance(source, DcpFolder) and (source.folder / manifests.NAME).exists()
    return manifests.read(source.folder) if is_ours else None  # type: ignore[attr-defined]


def changed_base(base: dict[str, Any], location: str) -> Refusal:
    """The error for a base whose weights are not those on record."""
    return Refusal(
        f"the adapter was trained on other weights than {location} has now.",
        f"Its base was {base['source']}" + (f" at revision {base['revision']}" if base["revision"] else "") + ". "
        "Put that back; or name a copy of it with init.weights, or in an export with --base.",
    )


class StoredModel(Source):
    """`aliases` has the other keys of tied tensors. `base` is where a LoRA run's base is, if it has moved."""

    def __init__(self, path: Path, manifest: Manifest, ema: bool = False, base: str | None = None) -> None:
        self._stored, self._ema, self._manifest, self._moved_base = DcpFolder(path), ema, manifest, base
        self.folder = path
        self._lora = manifest.get("lora")
        self._base: Source | None = None
        self._in_base: dict[str, Any] = manifest["lora"]["omitted"] if self._lora else {}
        aliases, stored = manifest["aliases"], self._stored.shapes
        shapes = {key.removeprefix("model."): it for key, it in stored.items() if key.startswith("model.")}
        shapes |= {name: torch.Size(shape) for name, (_, shape) in self._in_base.items()}
        self._names = {key: aliases.get(it, it) for key, it in Naming.of(manifest).keys([*shapes, *aliases]).items()}
        self._adapters: dict[str, dict[str, str]] = {}  # the names of A and B, by their layer's path
        if self._lora:
            for found in filter(None, map(_ADAPTER.fullmatch, shapes)):
                self._adapters.setdefault(found[1], {})[found[3]] = found[0]
            self._names = {without_adapter(key): it for key, it in self._names.items() if not _ADAPTER.fullmatch(key)}
            self.identity = checksums.digest({repr(manifest["files"]): 0, repr(self._lora["base"]): 1})
        first: dict[str, str] = {}
        untied = {f"{path}.weight" for path in self._adapters}  # merging changes only one of its uses
        for key in sorted(self._names.keys() - untied, key=lambda key: without_adapter(self._names[key]) != key):
            first.setdefault(self._names[key], key)
        self.aliases = {key: first[it] for key, it in self._names.items() if key not in untied and first[it] != key}
        added = added_entries(self._stored, torch.device("cpu"))
        self.added = {key: it for key, it in added.items() if isinstance(it, Tensor)}
        self.objects = {key: it for key, it in added.items() if key not in self.added}
        self.shapes = {key: shapes[name] for key, name in self._names.items() if key not in self.aliases}
        self.shapes |= {key: it.shape for key, it in self.added.items()}

    def tensor(self, name: str) -> Tensor:
        """A whole tensor, with its layer's adapter added."""
        values, (path, _, last) = self.unmerged(name), name.rpartition(".")
        if last != "weight" or path not in self._adapters:
            return values
        down, up = (self._own(self._adapters[path][it]) for it in "AB")
        change = up.flatten(1) @ down.flatten(1) * self._lora["scale"]  # type: ignore[index]
        return values + (change.T if path in self._lora["transposed"] else change.view_as(values))  # type: ignore[index]

    def read(self, name: str, start: int, out: Tensor) -> None:
        """The tensor is whole for a moment."""
        if out.numel():
            out.copy_(self.tensor(name).reshape(-1)[start : start + out.numel()])

    def unmerged(self, key: str) -> Tensor:
        """A whole tensor, without the adapter."""
        if key in self.added:
            return self.added[key]
        name = self._names[key]
        return self._open_base().tensor(self._in_base[name][0]).float() if name in self._in_base else self._own(name)

    def adapter_tensors(self) -> dict[str, Tensor]:
        """Each layer's A and B, by their names in the model."""
        return {name: self._own(name) for pair in self._adapters.values() for name in pair.values()}

    def _own(self, name: str) -> Tensor:
        averaged = self._ema and f"ema.{name}" in self._stored.shapes
        return self._stored.tensor(f"ema.{name}" if averaged else f"model.{name}")

    def _open_base(self) -> Source:
        if self._base is None:
            record = self._manifest["lora"]["base"]
            location = self._moved_base or record["source"]
            kept = dependencies.find(location, dependencies.kept_beside(self.folder, self._manifest))
            try:
                revision = None if self._moved_base else record["revision"]
                base = foreign.open_weights(str(kept[1]) if kept else hub.fetch(location, revision))
            except Refusal as error:
                raise Refusal(f"the adapter's base cannot be read: {error.cause}", "Name it with --base.") from None
            if (inner := manifest_of(base)) and "lora" in inner:
                base = StoredModel(base.folder, manifests.verify(base.folder))  # type: ignore[attr-defined]
            elif record["converted"]:
                model = description.skeletons(self._manifest)[0]
                base = conversions.as_loaded(base, model, model.state_dict())
            keys = record["keys"]
            if not set(keys) <= base.shapes.keys() or record["checksum"] != (
                base.identity or checksums.digest({key: checksums.of_tensor(base.tensor(key)) for key in keys})
            ):
                raise changed_base(record, location)
            self._base = base
        return self._base

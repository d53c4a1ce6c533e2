"""A checkpoint's model as plain PyTorch would have it: under its state dict's keys, and with LoRA merged in.

Exports read a checkpoint in this way, and so does a run that takes a LoRA checkpoint as its initial weights. A LoRA
checkpoint omits the frozen weights, or *base*, which are read from the file that the run started from.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import dependencies
from harness.checkpoint.format import checksums
from harness.checkpoint.format import manifest as manifests
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.naming import Naming, read_extra_state
from harness.checkpoint.format.source import TensorSource
from harness.engines.transforms import quantization
from harness.errors import Refusal, listing
from harness.pretrained import conversions, description, hub, load_pretrained

_ADAPTER = re.compile(r"(?P<layer>.+)\.lora_(embedding_)?(?P<factor>[AB])\.default(\.weight)?")


def without_adapter(name: str) -> str:
    """Return the `name` of a base tensor as it was before peft wrapped the tensor's layer."""
    return re.sub(r"(^|\.)(base_layer\.)+", r"\1", name)


def changed_base(record: dict[str, Any], location: str) -> Refusal:
    """Return the error for a base at `location` whose weights differ from those that the manifest's `record` names."""
    revision = f" at revision {record['revision']}" if record["revision"] else ""
    return Refusal(
        f"the adapter was trained on other weights than {location} has now.",
        f"Its base was {record['source']}{revision}. "
        "Restore those weights, or name a copy of them: with init.weights in a run, or with --base in an export.",
    )


class StoredModel(TensorSource):
    """The state dict of a checkpoint's model.

    In this class a tensor has a *key* in that state dict, and a *name* in the checkpoint. Key and name differ under
    LoRA, and where the model's hooks rename tensors. The file of a LoRA base is not opened until one of its tensors is
    read.

    Args:
        path: The checkpoint's folder.
        manifest: The checkpoint's manifest.
        ema: Whether to read the moving average in place of each tensor that has one.
        moved_base: Where a LoRA run's base is, if it has moved.

    Attributes:
        folder: The checkpoint's folder.
        aliases: A tied tensor has several keys, and `shapes` lists only one of them. This dict maps each other key to
            the listed one, as in `{"lm_head.weight": "embed.weight"}`.
        untied: The keys of the weights that the model ties to others, but that differ once their adapter is merged.
        added: The tensors that the model's hooks add to its state dict, by key.
    """

    def __init__(self, path: Path, manifest: Manifest, ema: bool = False, moved_base: str | None = None) -> None:
        self.folder, self._manifest, self._ema, self._moved_base = path, manifest, ema, moved_base
        self._stored = DcpFolder(path)
        self._lora: dict[str, Any] = manifest.get("lora") or {}
        # Maps the name of each tensor that the checkpoint omits to the pair (its key in the base's file, its shape).
        self._omitted = self._lora.get("omitted", {})
        shapes = {
            key.removeprefix("model."): shape for key, shape in self._stored.shapes.items() if key.startswith("model.")
        }
        shapes |= {name: torch.Size(shape) for name, (_, shape) in self._omitted.items()}
        tied = manifest["aliases"]
        names = {key: tied.get(name, name) for key, name in Naming.of(manifest).keys([*shapes, *tied]).items()}

        self._adapters: dict[str, dict[str, str]] = {}  # by the layer's path: the names of its factors "A" and "B"
        if self._lora:
            for found in filter(None, map(_ADAPTER.fullmatch, shapes)):
                self._adapters.setdefault(found["layer"], {})[found["factor"]] = found.string
            names = {without_adapter(key): name for key, name in names.items() if not _ADAPTER.fullmatch(key)}
            self.identity = checksums.digest({repr(manifest["files"]): int(ema), repr(self._lora["base"]): 1})
        self._names = names

        # Fused experts keep the matrices of all experts in one parameter. `_fused` maps the path of each adapted layer
        # of that kind to the pair (the parameter's key, whether the matrices are transposed).
        self._fused = self._lora.get("fused", {})
        self._layer_of = {self._fused.get(layer, [f"{layer}.weight"])[0]: layer for layer in self._adapters}
        # Keys that map to the same name are tied. A weight with an adapter is an exception: the adapter is merged into
        # that one key, whose values then differ from those of the keys that it was tied to.
        unadapted = [key for key in names if key not in self._layer_of]
        main_keys: dict[str, str] = {}  # the key to list for each name; a key that equals the name is preferred
        for key in sorted(unadapted, key=lambda key: without_adapter(names[key]) != key):
            main_keys.setdefault(names[key], key)
        self.untied = [key for key in self._layer_of if key in names and list(names.values()).count(names[key]) > 1]
        self.aliases = {key: main_keys[names[key]] for key in unadapted if main_keys[names[key]] != key}

        entries = read_extra_state(self._stored, torch.device("cpu"))
        self.added = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        self.objects = {key: value for key, value in entries.items() if key not in self.added}
        self.shapes = {key: shapes[name] for key, name in names.items() if key not in self.aliases}
        self.shapes |= {key: tensor.shape for key, tensor in self.added.items()}

    def tensor(self, name: str) -> Tensor:
        """Return a whole tensor, with its layer's adapter merged in. Here `name` is a key of the state dict.

        Raises:
            Refusal: Some adapted layer computes its weight, as under `weight_norm`, so there is none to merge into.
        """
        if computed := [layer for key, layer in self._layer_of.items() if key not in self._names]:
            cause = f"the adapter of {listing(computed, 3)} cannot be merged, since the layer computes its weight."
            raise Refusal(cause, "Run the checkpoint with `harness predict`, or leave the layer out of lora.targets.")
        values = self.unmerged(name)
        if (layer := self._layer_of.get(name)) is None:
            return values
        down, up = (self._read_stored(self._adapters[layer][factor]) for factor in "AB")
        # peft stacks the factors of all experts. The rows of A are grouped by expert. The columns of B are grouped by
        # LoRA's rank dimension, with one column for each expert in a group.
        if layer in self._fused:
            experts, is_transposed = len(values), self._fused[layer][1]
            change = torch.einsum("ore,eri->eoi", up.unflatten(1, (-1, experts)), down.unflatten(0, (experts, -1)))
            return values + (change.mT if is_transposed else change) * self._lora["scale"]
        change = up.flatten(1) @ down.flatten(1) * self._lora["scale"]
        return values + (change.T if layer in self._lora["transposed"] else change.view_as(values))

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Read a range of a tensor. The whole tensor is briefly in memory."""
        if out.numel():
            out.copy_(self.tensor(name).reshape(-1)[start : start + out.numel()])

    def unmerged(self, key: str) -> Tensor:
        """Return the whole tensor with this `key`, without its layer's adapter."""
        if key in self.added:
            return self.added[key]
        name = self._names[key]
        if name not in self._omitted:
            return self._read_stored(name)
        values = self._base.tensor(self._omitted[name][0]).float()
        # The adapters of a QLoRA run were trained on weights rounded to 4 bits, so merge them into the rounded weights.
        return quantization.rounded(values) if name in self._lora.get("quantized", ()) else values

    def adapter_tensors(self) -> dict[str, Tensor]:
        """Return the factors A and B of every adapter, by their names in the checkpoint."""
        return {name: self._read_stored(name) for factors in self._adapters.values() for name in factors.values()}

    def _read_stored(self, name: str) -> Tensor:
        is_averaged = self._ema and f"ema.{name}" in self._stored.shapes
        return self._stored.tensor(f"ema.{name}" if is_averaged else f"model.{name}")

    @cached_property
    def _base(self) -> TensorSource:
        """The LoRA base, converted as it was for the run, and checked against the recorded checksum."""
        record = self._lora["base"]
        location = self._moved_base or record["source"]
        revision = None if self._moved_base else record["revision"]
        kept = dependencies.find(location, dependencies.kept_beside(self.folder, self._manifest))
        try:
            base = load_pretrained.open_weights(str(kept[1]) if kept else hub.fetch(location, revision))
        except Refusal as error:
            raise Refusal(f"the adapter's base cannot be read: {error.cause}", "Name it with --base.") from None
        if isinstance(base, DcpFolder) and _is_lora_checkpoint(base.folder):
            base = StoredModel(base.folder, manifests.verify(base.folder), record.get("ema", False))
        elif record["converted"]:
            model = description.skeletons(self._manifest)[0]
            base = conversions.as_loaded(base, model, model.state_dict())
        keys = record["keys"]
        if set(keys) - base.shapes.keys():
            raise changed_base(record, location)
        checksum = base.identity or checksums.digest({key: checksums.of_tensor(base.tensor(key)) for key in keys})
        if checksum != record["checksum"]:
            raise changed_base(record, location)
        return base


def _is_lora_checkpoint(folder: Path) -> bool:
    return (folder / manifests.NAME).exists() and "lora" in manifests.read(folder)

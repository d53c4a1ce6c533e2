"""The frozen base of a LoRA run, and the file that the base was read from.

The *base* is the part of the model that never trains. Checkpoints omit each parameter of the base that can be read from
the file again. The `lora` entry of a checkpoint's manifest records the file's location and a checksum of the file's
values, so that a resume can find the base, and refuse a different one.
"""

import dataclasses
from typing import Any

import torch

from harness.checkpoint.format import checksums
from harness.compat.transformers_names import was_loaded
from harness.config.schema import InitConfig
from harness.config.sections import ModelSettings
from harness.engines.base import Engine
from harness.engines.shards import Shard
from harness.errors import Refusal, byte_size, listing
from harness.init import lora, weights
from harness.init.weights import PretrainedWeights
from harness.liveness import phase
from harness.pretrained import adapters
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import hints_of
from harness.pretrained.stored_model import changed_base, without_adapter


class FrozenBase:
    """Tracks which parameters of a LoRA base still equal those in its file.

    Call `start` for a new run, or `reopen` for a run from a checkpoint.

    Args:
        engine: The engine that holds the model.
        config: The run's settings, of which `lora` and `init` are used.

    Attributes:
        pretrained: The file that the base was read from, if there is one.
    """

    def __init__(self, engine: Engine, config: ModelSettings) -> None:
        self._engine, self._config = engine, config
        self._layers = adapters.layers_of(engine.model)
        # The adapters on fused experts. Each of these wraps a module, and adapts one parameter of that module.
        self._fused = {path: layer for path, layer in self._layers.items() if hasattr(layer, "parameter_name")}
        self.pretrained: PretrainedWeights | None = None
        self._record: dict[str, Any] | None = None  # the manifest's `lora.base`: the file's location, keys and checksum
        self._shards: dict[str, Shard] = {}  # the shards that began with the file's values, by name
        self._file_keys: dict[str, str] = {}  # for each of `_shards` that can be read from the file again, its key
        self._shard_checksums: dict[str, int] = {}  # the initial checksum of each of `_shards`
        self._buffer_checksums = {
            name: checksums.of_tensor(buffer) for name, buffer in engine.layout.model_buffers.items()
        }

    def start(self, pretrained: PretrainedWeights | None) -> None:
        """Collective. Record the base of a new run, once the shards have their initial values.

        `pretrained` is the file that the harness has loaded, or None. The model's constructor may instead have loaded a
        file itself, with transformers' `from_pretrained`. That file then counts as the base's file.
        """
        model = self._engine.model
        if pretrained is None and is_transformers_model(model) and was_loaded(model):
            init = InitConfig(str(model.name_or_path), allow_missing=["*"], allow_unexpected=["*"])
            try:
                pretrained = weights.open_pretrained(self._engine, init)
            except Refusal:
                return  # checkpoints then hold the whole base
        if pretrained:
            self._track(pretrained, self._base_shards_in(pretrained))

    def reopen(self, stored: dict[str, Any] | None) -> None:
        """Collective. Load the base that a checkpoint was written with. `stored` is the `lora` entry of its manifest.

        If the config names another location for the base than the recorded one, the base is read from there.

        Raises:
            Refusal: The base cannot be read.
        """
        if not (record := stored and stored["base"]):
            return
        engine, init = self._engine, self._config.init
        # The record has two locations: `given` is what the user wrote, and `source` is what that resolved to. Read from
        # `source` unless the config names a new location, because `given` may mean other weights by now. For example,
        # it may be a relative path, or the folder of a run that has since saved more checkpoints.
        if init.weights == record["given"] or not (init.weights or hints_of(engine.model).get("source")):
            init = dataclasses.replace(init, weights=record["source"])
        init = dataclasses.replace(init, allow_missing=["*"], allow_unexpected=["*"])
        try:
            pretrained = weights.open_pretrained(engine, init, given_as=record["given"])
        except Refusal as error:
            raise Refusal(f"the adapter's base cannot be read: {error.cause}", "Name it with init.weights.") from None
        assert pretrained is not None
        accepted = {None, *record["keys"]}
        shards = [shard for shard in self._base_shards_in(pretrained) if pretrained.file_key(shard.name) in accepted]
        with phase("load"):
            pretrained.load(shards, None, engine.world.device)
        self._track(pretrained, shards)

    def restore(self, stored: dict[str, Any] | None) -> set[str]:
        """Collective. Prepare to load a checkpoint: check its base, and reload the base's shards that have changed.

        Args:
            stored: The `lora` entry of the checkpoint's manifest.

        Returns:
            The names of the parameters that the checkpoint omits.

        Raises:
            Refusal: The checkpoint has another base, other adapters or another scale than this run.
        """
        if not stored:
            return set()
        if stored["rank"] == self._config.lora.rank and stored["scale"] != lora.scale_of(self._config.lora):
            alpha = stored["scale"] * stored["rank"]
            raise Refusal("the checkpoint's adapters were trained at another scale.", f"Set lora.alpha={alpha:g}.")
        if not stored["base"]:
            return set()
        if not (self._record and self.pretrained):
            raise changed_base(stored["base"], "the model")
        if stored["base"]["checksum"] != self._record["checksum"]:
            if stored["omitted"].keys() - self._shards.keys():
                raise Refusal("the checkpoint has other adapters than this run.", "Use the run's own lora settings.")
            raise changed_base(stored["base"], self._record["source"])
        changed = self._changed_shards()
        shards = [shard for name, shard in self._shards.items() if name in changed]
        self.pretrained.load(shards, None, self._engine.world.device)
        return set(stored["omitted"])

    def describe(self) -> dict[str, Any]:
        """Collective. Return the `lora` entry of a manifest.

        In the entry, `omitted` has the parameters that need not be saved. It maps each name to the parameter's key in
        the base's file and its shape. `differing` lists the tensors, other than the adapters, whose values differ from
        those in the base's file. An exported adapter has to include the differing tensors.
        """
        config, unchanged = self._config.lora, self._shards.keys() - self._changed_shards()
        as_in_file = unchanged - set(self.pretrained.resized if self.pretrained else ())
        differing = [
            name
            for param in self._engine.layout.model_params
            if not param.is_base or (self._record and param.name not in as_in_file)
            for name in param.names
        ]
        differing += self._changed_buffers()
        originals = adapters.original_names(self._engine.model)
        return {
            "rank": config.rank,
            "scale": lora.scale_of(config),
            "dropout": config.dropout,
            "transposed": [path for path, layer in self._layers.items() if lora.is_transposed(layer.get_base_layer())],
            "fused": {
                path: [
                    f"{without_adapter(path + '.')}{layer.parameter_name}",
                    getattr(layer.get_base_layer(), "is_transposed", False),
                ]
                for path, layer in self._fused.items()
            },
            "base": self._record,
            "quantized": [param.name for param in self._engine.layout.params if param.is_quantized],
            "omitted": {
                name: [key, list(self._shards[name].shape)]
                for name, key in self._file_keys.items()
                if name in unchanged
            },
            "differing": [originals[name] for name in differing if name in originals],
        }

    @property
    def line(self) -> str:
        """The text on LoRA in a run's start-up summary: what trains, the base's memory, and what is saved of it."""
        base = [shard for shard in self._engine.shards if shard.param.is_base]
        trained = [param for param in self._engine.layout.model_params if not param.is_base]
        layer_names = dict.fromkeys(
            getattr(layer, "parameter_name", path.rpartition(".")[2]) for path, layer in self._layers.items()
        )
        in_full = [param.name.rpartition(".")[0] or param.name for param in trained if ".lora_" not in param.name]
        quantized = sum(shard.param.is_quantized for shard in base)
        in_4_bits = f", with {quantized} layers in NF4" if quantized else ""
        saved = sum(shard.shape.numel() for shard in base if shard.name not in self._file_keys)
        text = f"rank {self._config.lora.rank} on {len(self._layers)} layers ({listing(layer_names, 7)})"
        if in_full:
            text += f", and all of {listing(dict.fromkeys(in_full), 3)}"
        text += f": {sum(param.shape.numel() for param in trained):,} parameters\n"
        if lora.fused_experts(self._engine.model) and not self._fused:
            text += "the experts have no adapters; to give them some, add `experts` to lora.targets\n"
        text += f"the base takes {byte_size(sum(shard.nbytes for shard in base))} on rank 0{in_4_bits}; "
        text += f"checkpoints hold {saved:,} of its parameters that no file has" if saved else "checkpoints omit it"
        return text

    def notes_on_idle_adapters(self) -> list[str]:
        """Collective. Return a note if some adapters got no gradient on any rank. Call it after the first step."""
        reached = self._union_over_ranks(self._engine.reached)
        accounted_for = {  # an adapter that is frozen for now is not expected to get a gradient
            param.name.partition(".lora_")[0]
            for param in self._engine.layout.params
            if param.index in reached or not (param.tensor.requires_grad or param.is_base)
        }
        if idle := [path for path in self._layers if path not in accounted_for]:
            return [
                f"the adapters of {listing(idle, 3)} got no gradient in the first step. If the model reads such a "
                "layer's weight and does not call the layer, they never train; name other layers in lora.targets"
            ]
        return []

    def _base_shards_in(self, pretrained: PretrainedWeights) -> list[Shard]:
        return [shard for shard in self._engine.shards if shard.param.is_base and shard.name in pretrained.keys]

    def _track(self, pretrained: PretrainedWeights, shards: list[Shard]) -> None:
        """Collective. Record the file `pretrained`, and which of `shards` have the same values as that file.

        The base's checksum is computed from the file's values. The shards may hold rounded values, so a checksum of the
        shards would depend on the run's precision.
        """
        in_file, differing = {}, set()
        with phase("load"):
            for shard in shards:
                values = torch.empty_like(shard.values, dtype=torch.float32)
                pretrained.source.read_region(pretrained.keys[shard.name][0], shard.region, values)
                in_file[shard.name] = checksums.of_shard(shard, values)
                if not torch.equal(shard.rounded(values), shard.values):
                    differing.add(shard.name)  # the constructor has changed the parameter after loading it
        differing = self._union_over_ranks(differing)
        self.pretrained = pretrained
        self._shards = {shard.name: shard for shard in shards if shard.name not in differing}
        self._shard_checksums = {name: checksums.of_shard(shard) for name, shard in self._shards.items()}
        self._file_keys = {name: key for name in self._shards if (key := pretrained.file_key(name))}
        by_key = {key: in_file[name] for name, key in self._file_keys.items()}
        checksum = checksums.digest(checksums.sum_over_ranks(by_key, self._engine.world))
        keys = list(self._file_keys.values())
        self._record = pretrained.provenance | {"keys": keys, "checksum": pretrained.source.identity or checksum}
        self._buffer_checksums = {
            name: checksums.of_tensor(pretrained.source.tensor(pretrained.keys[name][0]))
            for name in self._engine.layout.model_buffers
            if name in pretrained.keys
        }

    def _changed_shards(self) -> set[str]:
        """Collective. Return the names of the tracked parameters that no longer have the file's values."""
        first = self._shard_checksums
        return self._union_over_ranks({name for name in first if checksums.of_shard(self._shards[name]) != first[name]})

    def _changed_buffers(self) -> list[str]:
        """Collective. Return the names of the buffers that have changed on any rank, such as running statistics."""
        first, now = self._buffer_checksums, self._engine.layout.model_buffers
        changed = {name for name in first if name in now and checksums.of_tensor(now[name]) != first[name]}
        return sorted(self._union_over_ranks(changed))

    def _union_over_ranks(self, local: set[Any]) -> set[Any]:
        return set().union(*self._engine.world.gather(local))

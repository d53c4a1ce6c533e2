"""The frozen base of a LoRA run. Checkpoints leave out what can be read from its file again, and say which file."""

import dataclasses
from typing import Any

import torch

from harness.checkpoint import checksums
from harness.checkpoint.conversions import is_transformers_model
from harness.checkpoint.stored_model import changed_base
from harness.compat.transformers_names import was_loaded
from harness.config.schema import Config, InitConfig
from harness.engines.base import Engine
from harness.engines.shards import Shard
from harness.errors import Refusal, byte_size, listing
from harness.init import adapters, lora, weights
from harness.init.weights import Pretrained
from harness.pulse import phase


class FrozenBase:
    """Its methods are collective. Call `start` for a fresh run, or else `reopen` with a manifest's `lora`."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine, self._config = engine, config
        self._pretrained: Pretrained | None = None
        self._shards: dict[str, Shard] = {}  # those that were read from it
        self._at_first: dict[str, int] = {}
        self._buffers = {name: checksums.of_tensor(it) for name, it in engine.layout.model_buffers.items()}
        self._record: dict[str, Any] | None = None
        self._layers = adapters.layers_of(engine.model)

    @property
    def pretrained(self) -> Pretrained | None:
        """The file that it was read from, if any."""
        return self._pretrained

    def start(self, pretrained: Pretrained | None) -> None:
        """Call once the shards have their first values, from that file or else from the constructor."""
        engine, model = self._engine, self._engine.model
        if pretrained is None and is_transformers_model(model) and was_loaded(model):
            try:
                pretrained = weights.open_pretrained(engine, InitConfig(str(model.name_or_path), "auto", ["*"], ["*"]))
            except Refusal:
                return
        if pretrained:
            self._take(pretrained, [it for it in engine.shards if it.param.is_base and it.name in pretrained.keys])

    def reopen(self, stored: dict[str, Any] | None) -> None:
        """Read the base that a checkpoint was written with; from the config's source, if it names one."""
        if not (record := stored and stored["base"]):
            return
        engine, init, hints = self._engine, self._config.init, getattr(self._engine.model, "pretrained", None)
        is_named = init.weights or (isinstance(hints, dict) and hints.get("source"))
        if not is_named or init.weights == record["given"]:  # that may be a run which has gone on, or a relative path
            init = dataclasses.replace(init, weights=record["source"])
        init = dataclasses.replace(init, allow_missing=["*"], allow_unexpected=["*"])
        try:
            pretrained = weights.open_pretrained(engine, init, given_as=record["given"])
        except Refusal as error:
            raise Refusal(f"the adapter's base cannot be read: {error.cause}", "Name it with init.weights.") from None
        assert pretrained is not None
        shards = [it for it in engine.shards if it.param.is_base and it.name in pretrained.keys]
        shards = [it for it in shards if pretrained.origin(it.name) in (None, *record["keys"])]
        with phase("load"):
            pretrained.load(shards, None, engine.world.device)
        self._take(pretrained, shards)

    def restore(self, stored: dict[str, Any] | None) -> set[str]:
        """Before a checkpoint's tensors are loaded: refuse another base, and undo changes. Returns what it omits."""
        if stored and stored["rank"] == self._config.lora.rank and stored["scale"] != lora.scale_of(self._config.lora):
            alpha = stored["scale"] * stored["rank"]
            raise Refusal("the checkpoint's adapters were trained at another scale.", f"Set lora.alpha={alpha:g}.")
        if not (stored and stored["base"]):
            return set()
        if stored["base"]["checksum"] != (self._record or {}).get("checksum"):
            if not stored["omitted"].keys() <= self._shards.keys() and self._record:
                raise Refusal("the checkpoint has other adapters than this run.", "Use the run's own lora settings.")
            raise changed_base(stored["base"], self._record["source"] if self._record else "the model")
        assert self._pretrained is not None
        unchanged = self._unchanged()
        changed = [it for name, it in self._shards.items() if name not in unchanged]
        self._pretrained.load(changed, None, self._engine.world.device)
        return set(stored["omitted"])

    def describe(self) -> dict[str, Any]:
        """The manifest's `lora`. Its `omitted` has the key in the base and the shape of what need not be saved.

        `differing` has the tensors, other than the adapters, that are not as the base has them.
        """
        config, layout, unchanged = self._config.lora, self._engine.layout, self._unchanged()
        omitted = {name: [key, list(self._shards[name].shape)] for name in unchanged if (key := self._origin(name))}
        own = [it for it in layout.model_params if not it.is_base or (self._record and it.name not in unchanged)]
        plain = adapters.plain_names(self._engine.model) or {}
        names = [*(name for param in own for name in param.names), *self._moved_buffers()]
        return {
            "rank": config.rank,
            "scale": lora.scale_of(config),
            "dropout": config.dropout,
            "transposed": [path for path, it in self._layers.items() if lora.is_transposed(it.get_base_layer())],
            "base": self._record,
            "omitted": omitted,
            "differing": [plain[name] for name in names if name in plain],
        }

    @property
    def line(self) -> str:
        """For the start-up lines."""
        shards, layout = self._engine.shards, self._engine.layout
        base = [it for it in shards if it.param.is_base]
        kinds = dict.fromkeys(path.rpartition(".")[2] for path in self._layers)
        trained = [it for it in layout.model_params if not it.is_base]
        whole = dict.fromkeys(it.name.rpartition(".")[0] or it.name for it in trained if ".lora_" not in it.name)
        stored = sum(it.shape.numel() for it in base if not self._origin(it.name))
        return (
            f"rank {self._config.lora.rank} on {len(self._layers)} layers ({listing(kinds, 7)})"
            + (f", and all of {listing(whole, 3)}" if whole else "")
            + f": {sum(it.shape.numel() for it in trained):,} parameters\n"
            + f"the base takes {byte_size(sum(it.values.nbytes for it in base))} on rank 0; "
            + (f"checkpoints hold {stored:,} of its parameters, as no file does" if stored else "checkpoints omit it")
        )

    def idle_adapters(self) -> list[str]:
        """After the first step: a note on the adapters that no rank's backward has reached."""
        engine = self._engine
        names = {engine.layout.params[index].name for own in engine.world.gather(engine.reached) for index in own}
        waiting = {it.name for it in engine.layout.params if not it.tensor.requires_grad and not it.is_base}
        reached = {name.partition(".lora_")[0] for name in names | waiting}
        if idle := [path for path in self._layers if path not in reached]:
            return [
                f"the adapters of {listing(idle, 3)} got no gradient in the first step. If the model reads such a "
                "layer's weight and does not call the layer, they never train; name other layers in lora.targets"
            ]
        return []

    def _take(self, pretrained: Pretrained, shards: list[Shard]) -> None:
        """The checksum is of the file's values, and so the same in every precision."""
        world, terms, differing = self._engine.world, {}, set()
        with phase("load"):
            for shard in shards:
                pretrained.read(shard, values := torch.empty_like(shard.values, dtype=torch.float32))
                terms[str(pretrained.origin(shard.name))] = checksums.of_shard(shard, values)
                differing |= set() if torch.equal(values.to(shard.values.dtype), shard.values) else {shard.name}
        differing = differing.union(*world.gather(differing))  # the constructor has changed them after loading
        self._pretrained, self._shards = pretrained, {it.name: it for it in shards if it.name not in differing}
        self._at_first = self._checksums()
        keys = [key for name in self._shards if (key := self._origin(name))]
        checksum = checksums.digest(checksums.joined({key: terms[key] for key in keys}, world))
        self._record = pretrained.whence | {"keys": keys, "checksum": pretrained.source.identity or checksum}
        names = [name for name in self._engine.layout.model_buffers if name in pretrained.keys]
        self._buffers = {it: checksums.of_tensor(pretrained.source.tensor(pretrained.keys[it][0])) for it in names}

    def _origin(self, name: str) -> str | None:
        return self._pretrained.origin(name) if self._pretrained and name in self._shards else None

    def _moved_buffers(self) -> list[str]:
        """Those that some rank no longer has as they began, such as running statistics."""
        now = self._engine.layout.model_buffers
        moved = {name for name, it in self._buffers.items() if name in now and checksums.of_tensor(now[name]) != it}
        return sorted(moved.union(*self._engine.world.gather(moved)))

    def _checksums(self) -> dict[str, int]:
        return {name: checksums.of_shard(shard) for name, shard in self._shards.items()}

    def _unchanged(self) -> list[str]:
        own = {name for name, it in self._checksums().items() if it != self._at_first[name]}
        changed = own.union(*self._engine.world.gather(own))
        return [name for name in self._shards if name not in changed]

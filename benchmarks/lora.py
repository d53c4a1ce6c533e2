"""LoRA's memory against full fine-tuning's, for SmolLM2-135M in bf16 on 2 CPU ranks: python -m benchmarks.lora"""

import os
from typing import Any

import torch

import harness
from benchmarks.memory import allocator_peak
from benchmarks.running import table
from harness.cli import jobs
from harness.compat.torch_names import storage_id, tree_leaves
from harness.config.parse import parse
from harness.config.schema import Config
from harness.jobs.plan import estimate
from harness.training.trainer import components_of
from tests.running import ENGINES, on_ranks

SETTINGS: dict[str, Any] = {
    "model": {"_target_": "harness.models.hf.causal_lm", "name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "task": {"_target_": "harness.tasks.causal_lm.CausalLM"},
    "optimizer": {"_target_": "torch.optim.AdamW"},
    "data": {"train": {"_target_": "harness.data.builtin.RandomTokens", "length": 8, "seq_len": 64, "vocab_size": 999}},
    "precision": {"name": "bf16"},
    "trainer": {"batch_size": 2},
}
RECIPES = {"full": {}, "LoRA": {"rank": 8}, "LoRA, all-linear": {"rank": 8, "targets": ["all-linear"]}}


def _mib(tensors: Any) -> float:
    """Of the storages that they lie on, so that padding counts too."""
    storages = [it.untyped_storage() for it in tree_leaves(tensors) if isinstance(it, torch.Tensor)]
    return sum({storage_id(it): it.nbytes() for it in storages}.values()) / 2**20


class Sizes:
    """Looks just before the second update, when all three exist."""

    def on_before_update(self, trainer: harness.Trainer) -> None:
        optimizer = components_of(trainer).loop.updater.optimizer
        state = [list(it.inner.state.values()) for it in optimizer.optimizers]
        weights = [shard.values for shard in components_of(trainer).engine.shards]
        self.mib = [_mib(weights), _mib([it for _, it in optimizer.gradients]), _mib(state)]


def _measure(settings: dict[str, Any]) -> list[float]:
    sizes = Sizes()
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer = harness.Trainer(**settings, callbacks=[sizes])
        batches = trainer.batches()
        for _ in range(2):
            trainer.step(next(batches))
    return [*sizes.mib, allocator_peak(profile) / 2**20]


def main() -> None:
    rows: list[list[object]] = []
    for engine in ("fairscale-flat", "fsdp2"):
        for name, lora in RECIPES.items():
            settings = SETTINGS | {"engine": ENGINES[engine], "lora": lora}
            *sizes, peak = map(max, zip(*on_ranks(2, _measure, settings, timeout_s=300), strict=True))
            planned = on_ranks(1, estimate, parse(Config, settings | {"plan": {"world_size": 2}}))[0].peak / 2**20
            if not lora:
                full = sum(sizes)
            rows.append(
                [
                    engine,
                    name,
                    *(f"{it:.1f}" for it in sizes),
                    f"{sum(sizes) / full:.3f}",
                    f"{peak:.0f}",
                    f"{planned:.0f}",
                ]
            )
    print(table(["Engine", "Training", "Weights", "Gradients", "Optimizer", "Share", "Peak", "Planned peak"], rows))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jobs.preload()
    main()

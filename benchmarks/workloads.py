"""The work that every contender does: one model, one dataset, one batch size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torchvision
from harness.models.gpt import GPT
from harness.models.transformer import Block
from torch import Tensor, nn

from harness.data.builtin import RandomTokens, random_images

LR, WEIGHT_DECAY, LORA_RANK = 1e-4, 0.01, 16


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    unit: type[nn.Module]
    data: Callable[[], Any]
    batch: int  # a rank
    task: str
    lora_targets: tuple[str, ...] = ()  # if any, only adapters of LORA_RANK on these layers train
    low_precision: str = ""  # "float8" for the blocks' linear layers, or "nf4" for LoRA's base


class Photos(torch.utils.data.Dataset):
    """Many images of noise, in the memory of a few."""

    is_random = False

    def __init__(self, size: int) -> None:
        self._few = random_images(64, size, 1000)

    def __len__(self) -> int:
        return 10**5

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._few[index % len(self._few)]


def resnet50(size: int, batch: int) -> Workload:
    block = torchvision.models.resnet.Bottleneck
    return Workload(torchvision.models.resnet50, block, partial(Photos, size), batch, "classification")


def gpt(vocab_size: int, seq_len: int, layers: int, width: int, heads: int, batch: int) -> Workload:
    model = partial(GPT, vocab_size, seq_len, layers, width, heads)
    return Workload(model, Block, partial(RandomTokens, 10**5, seq_len, vocab_size), batch, "causal_lm")


WORKLOADS = {
    "transformer": gpt(256, 128, layers=6, width=256, heads=4, batch=4),
    "resnet18": Workload(
        partial(torchvision.models.resnet18, num_classes=10),
        torchvision.models.resnet.BasicBlock,
        partial(random_images, 4096, 32, 10),
        16,
        "classification",
    ),
    "gpt2_124m": gpt(50304, 1024, layers=12, width=768, heads=12, batch=16),
    "gpt_1b": gpt(50304, 2048, layers=18, width=2048, heads=16, batch=8),
    "six_tiny_blocks": gpt(64, 16, layers=6, width=32, heads=2, batch=2),
    "tiny": gpt(64, 16, layers=2, width=32, heads=2, batch=2),
    "resnet50": resnet50(224, batch=128),
    "tiny_resnet50": resnet50(32, batch=2),
}
WORKLOADS |= {f"{it}_lora": replace(WORKLOADS[it], lora_targets=("qkv", "out")) for it in ("gpt_1b", "tiny")}
for _size in ("gpt_1b", "tiny"):
    WORKLOADS[f"{_size}_float8"] = replace(WORKLOADS[_size], low_precision="float8")
    WORKLOADS[f"{_size}_nf4"] = replace(WORKLOADS[f"{_size}_lora"], low_precision="nf4")


# The harness takes `_target_` names, and these are its way to the same objects.
def model_of(workload: str) -> nn.Module:
    return WORKLOADS[workload].model()


def data_of(workload: str) -> Any:
    return WORKLOADS[workload].data()


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)

"""Which number format a job computes in, and what that takes on its device."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.compat import emulation
from harness.compat.torch_names import NormBase
from harness.config.schema import PrecisionConfig
from harness.engines.layout import ParamInfo
from harness.errors import Refusal

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """The chosen number format, on one device."""

    name: str
    device: torch.device
    emulated: bool
    config: PrecisionConfig

    @property
    def dtype(self) -> torch.dtype:
        """The type that forward and backward compute in."""
        return DTYPES[self.name]

    @property
    def is_mixed(self) -> bool:
        """Whether that is a half type, beside fp32 master weights."""
        return self.name != "fp32"

    def autocast(self) -> AbstractContextManager[Any]:
        """The context in which to call the model."""
        return torch.autocast(self.device.type, self.dtype) if self.is_mixed else nullcontext()

    def describe(self) -> str:
        """The format, for the start-up lines."""
        parts = [self.name]
        if self.is_mixed:
            parts.append("fp32 master weights")
        if self.name == "fp16":
            parts.append("dynamic loss scale")
        if self.emulated:
            parts.append("heavy operations emulated in fp32")
        return ", ".join(parts)

    def notes(self) -> list[str]:
        """A note for each precision setting that has no effect here."""
        on_cuda, defaults = self.device.type == "cuda", PrecisionConfig()
        scaling = (self.config.init_scale, self.config.growth_interval)
        idle = {
            "precision.tf32 has no effect on CPU": self.config.tf32 and not on_cuda,
            "precision.emulate has no effect in fp32 or on CUDA": self.config.emulate and not self.emulated,
            f"the loss scale settings have no effect in {self.name}": self.name != "fp16"
            and scaling != (defaults.init_scale, defaults.growth_interval),
        }
        return [note for note, applies in idle.items() if applies]


def choose(config: PrecisionConfig, device: torch.device) -> Precision:
    """Settle `auto`, and set up this process's kernels."""
    name: str = config.name
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if name == "bf16" and not has_bf16:
            raise Refusal(
                f"precision=bf16, but {torch.cuda.get_device_name()} has no bf16 units.", "Use precision=fp16."
            )
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
        return Precision(("bf16" if has_bf16 else "fp16") if name == "auto" else name, device, False, config)
    name = "fp32" if name == "auto" else name
    emulated = name != "fp32" and (not emulation.has_units(name) if config.emulate is None else config.emulate)
    emulation.switch(emulated)
    return Precision(name, device, emulated, config)


def seen_as(param: ParamInfo, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The compute type, but fp32 for normalisation layers, whose kernels want that beside their statistics.

    They get copies of their gathered weights. The usual cure, an fp32 unit each, costs three collectives a layer.
    """
    norms: tuple[type, ...] = (NormBase,)
    if device.type == "cpu":  # where autocast does not do it for these
        norms += (nn.LayerNorm, nn.GroupNorm)
    return torch.float32 if any(isinstance(owner, norms) for owner, _ in param.sites) else dtype

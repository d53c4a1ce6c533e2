"""Chooses the number format that a job computes in, and sets up the device for it."""

import importlib.util
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from harness.compat.torch_names import NormBase
from harness.config.schema import PrecisionConfig
from harness.engines.layout import ParamInfo
from harness.engines.transforms import emulation
from harness.errors import Refusal

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "float8": torch.bfloat16}


@dataclass(frozen=True)
class Precision:
    """The number format that a job computes in.

    Attributes:
        name: "fp32", "bf16", "fp16" or "float8"; never "auto". Under "float8", only the linear layers compute in
            float8, and the rest of the model computes in bf16.
        device: The device that the format was chosen for.
        emulated: Whether the heavy CPU operators run in fp32 on half inputs; see emulation.py.
        config: The `precision` section.
    """

    name: str
    device: torch.device
    emulated: bool
    config: PrecisionConfig

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that forward and backward compute in."""
        return DTYPES[self.name]

    @property
    def is_mixed(self) -> bool:
        """Whether the job computes in a half type, and keeps master weights in fp32."""
        return self.name != "fp32"

    @property
    def emulates_float8(self) -> bool:
        """Whether float8 products are computed in fp32 from the rounded values, as on hardware without float8 units."""
        if self.name != "float8":
            return False
        lacks_units = self.device.type == "cpu" or torch.cuda.get_device_capability(self.device) < (8, 9)
        return lacks_units or bool(self.config.emulate)

    def convert(self, model: nn.Module, tp_size: int) -> list[str]:
        """Give `model` float8 layers if the job computes in float8, and return notes. `tp_size` is `engine.tp_size`.

        Raises:
            Refusal: torchao is not installed, or no layer can compute in float8.
        """
        if self.name != "float8":
            return []
        if not importlib.util.find_spec("torchao"):
            raise Refusal("precision=float8 needs torchao.", "Install the float8 extra: pip install torchao.")
        from harness.engines.transforms import float8

        return [float8.convert(model, self.emulates_float8, tp_size)]

    @property
    def uses_tf32(self) -> bool:
        """Whether fp32 matrix products may round their inputs to TF32."""
        return self.config.tf32 and self.device.type == "cuda"

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which to call the model."""
        return torch.autocast(self.device.type, self.dtype) if self.is_mixed else nullcontext()

    def describe(self) -> str:
        """Return a description of the format, which the job prints when it starts."""
        text = self.name
        if self.is_mixed:
            text += ", fp32 master weights"
        if self.name == "fp16":
            text += ", dynamic loss scale"
        if self.emulates_float8:
            text += ", float8 products emulated"
        if self.emulated:
            text += ", heavy operations emulated in fp32"
        return text

    def notes(self) -> list[str]:
        """Return a note for each precision setting that has no effect in this job."""
        config, defaults = self.config, PrecisionConfig()
        sets_scale = config.init_scale != defaults.init_scale or config.growth_interval != defaults.growth_interval
        emulates = self.emulated or self.emulates_float8
        conditions = {
            "precision.tf32 has no effect on CPU": config.tf32 and not self.uses_tf32,
            "precision.emulate has no effect in fp32 or on CUDA": config.emulate and not emulates,
            f"the loss scale settings have no effect in {self.name}": sets_scale and self.name != "fp16",
        }
        return [note for note, applies in conditions.items() if applies]


def choose(config: PrecisionConfig, device: torch.device) -> Precision:
    """Resolve the `precision` section `config` for `device`, and switch this process's TF32 or emulation to match.

    Raises:
        Refusal: bf16 is asked for on a GPU that lacks it.
    """
    name: str = config.name
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if name == "auto":
            name = "bf16" if has_bf16 else "fp16"
        if name in ("bf16", "float8") and not has_bf16:
            cause = f"precision={name}, but {torch.cuda.get_device_name()} has no bf16 units."
            raise Refusal(cause, "Use precision=fp16.")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
        return Precision(name, device, False, config)
    if name in ("auto", "fp32"):
        name, emulated = "fp32", False
    elif config.emulate is None:
        emulated = not emulation.has_hardware_for("fp16" if name == "fp16" else "bf16")
    else:
        emulated = config.emulate
    emulation.switch(emulated)
    return Precision(name, device, emulated, config)


def compute_dtype_of(param: ParamInfo, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which the model must see `param`, in a job that computes in `dtype` on `device`.

    The result is usually `dtype`. It is fp32 in normalisation layers, whose kernels need fp32 weights beside their fp32
    statistics. FSDP scripts usually keep such a layer in fp32 by wrapping it separately. The harness does not, since
    that costs three collective calls for each layer.

    The result is also fp32 for the original tensor of a parametrized weight. Spectral norm, for example, multiplies
    that tensor by fp32 buffers in operations that autocast does not cover.
    """
    if any(isinstance(module, ParametrizationList) or name.endswith("_orig") for module, name in param.sites):
        return torch.float32
    norms: tuple[type, ...] = (NormBase,)
    if device.type == "cpu":  # on CUDA, autocast runs these two in fp32 by itself
        norms += (nn.LayerNorm, nn.GroupNorm)
    return torch.float32 if any(isinstance(module, norms) for module, _ in param.sites) else dtype

"""Fast bf16 and fp16 on CPUs with no half-precision units.

Matrix products, convolutions and attention run torch's fp32 kernels on the half inputs, and round the result. That
is what hardware with fp32 accumulation computes, so storage, rounding and overflow stay those of the half type.
Only these operators' CPU kernels are replaced, so that no other operation pays for a detour through Python.
"""

from collections.abc import Callable
from typing import Any

import torch

from harness.compat.kernels import KernelOverrides

_HALVES = (torch.bfloat16, torch.float16)
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPERATORS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_OPERATORS += (_ATTENTION, _ATTENTION + "_backward", "mm.out", "addmm.out", "bmm.out")  # type: ignore[assignment]


def has_units(name: str) -> bool:
    """Whether this CPU multiplies the half type faster than fp32."""
    features = torch.cpu.get_capabilities()
    wanted = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith")}
    return any(features.get(feature) for feature in wanted[name])


def _register(library: torch.library.Library) -> None:
    for name in _OPERATORS:
        library.impl(name, _through_fp32(name), "CPU", with_keyset=True)


switch = KernelOverrides(_register).switch


def _through_fp32(name: str) -> Callable[..., Any]:
    original: Any = torch.library.get_kernel(f"aten::{name}", "CPU")

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        half = args[0].dtype
        if half not in _HALVES:
            return original.call_boxed(keys, *args, **kwargs)
        result = original.call_boxed(keys, *map(widen, args), **{key: widen(it) for key, it in kwargs.items()})
        if "out" in kwargs:
            return kwargs["out"].resize_as_(result).copy_(result)
        if name == _ATTENTION:
            return result[0].to(half), result[1]  # the log-sum-exp is fp32 in the native kernel too
        if isinstance(result, tuple):
            return tuple(part if part is None else part.to(half) for part in result)
        return result.to(half)

    return kernel

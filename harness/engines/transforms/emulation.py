"""Fast bf16 and fp16 on CPUs that have no half-precision hardware.

Matrix products, convolutions and attention convert their half inputs to fp32, run torch's fp32 kernels, and round the
result to the half type. Half-precision hardware that accumulates in fp32 computes the same. So tensors still take the
memory of the half type, and still round and overflow as that type does. Only the CPU kernels of these operators are
replaced, so no other operation is slowed by a call into Python.

`switch(True)` turns the emulation on for the process, and `switch(False)` turns it off.
"""

from collections.abc import Callable
from typing import Any

import torch

from harness.compat.kernels import KernelOverrides

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPERATORS = ["mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"]
_OPERATORS += [_ATTENTION, _ATTENTION + "_backward", "mm.out", "addmm.out", "bmm.out"]
_CPU_FEATURES = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


def has_hardware_for(name: str) -> bool:
    """Return whether this CPU has instructions that multiply the half type `name`, "bf16" or "fp16", fast."""
    return any(map(torch.cpu.get_capabilities().get, _CPU_FEATURES[name]))


def _register(library: torch.library.Library) -> None:
    for name in _OPERATORS:
        library.impl(name, _through_fp32(name), "CPU", with_keyset=True)


switch = KernelOverrides(_register).switch


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALF_DTYPES else value


def _through_fp32(name: str) -> Callable[..., Any]:
    """Return a kernel for the `aten` operator `name` that computes half inputs with the original kernel in fp32."""
    original: Any = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in _HALF_DTYPES:
            return original.call_boxed(keyset, *args, **kwargs)
        result = original.call_boxed(keyset, *map(_widen, args), **{key: _widen(arg) for key, arg in kwargs.items()})
        if "out" in kwargs:
            return kwargs["out"].resize_as_(result).copy_(result)
        if name == _ATTENTION:
            return result[0].to(dtype), result[1]  # torch's own half kernel returns the log-sum-exp in fp32 too
        if isinstance(result, tuple):
            return tuple(part if part is None else part.to(dtype) for part in result)
        return result.to(dtype)

    return kernel

"""Replaces each of torch's CUDA kernels with a call of its CPU kernel on the same memory.

The simulated GPUs' memory is host memory, so a CPU tensor can alias any CUDA tensor. Each read and write is reported to
the simulated device, with its stream, which is how races are found.
"""

import ctypes
import functools
import os
import re
import sys
import threading
import warnings

import torch

CPU = torch.device("cpu")
runtime = ctypes.CDLL(None)
runtime.simulator_access.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]

# These allocate, make views or call the runtime, and launch nothing. They keep their real implementations.
LAUNCH_NOTHING = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to"),
    *("as_strided", "view", "view_as_real", "view_as_complex", "_reshape_alias", "unfold"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense"),
}
# These have no CUDA kernel of their own, but reach the GPU without going through the dispatcher again.
ALSO_REPLACED = {"copy_", "convolution"}
# The CUDA forms of these accept other types than the CPU's. So they are first run with launches off, for their checks.
REHEARSED = re.compile(r"_fused_|_amp_|_foreach_|native_\w+_norm|nll_loss|embedding_dense|_adaptive|\w+_pool|upsample")
PLUMBING = re.compile(r"simulated_kernels|c10d|/torch/(_ops|_tensor|storage|library|utils/_contextlib)\.py")
NO_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

_thread = threading.local()
_library, _bitsandbytes = (torch.library.Library(name, "IMPL") for name in ("aten", "bitsandbytes"))


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")} | ALSO_REPLACED
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        for name in names:
            if name.partition(".")[0] not in LAUNCH_NOTHING:
                _library.impl(name, Kernel(name), "CUDA", with_keyset=True)
    # cuDNN, the fused attention kernels and Triton have no CPU form.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def install_for_bitsandbytes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            if name.startswith("bitsandbytes::"):
                _bitsandbytes.impl(name, Kernel(name.partition("::")[2], "bitsandbytes"), "CUDA", with_keyset=True)


class Kernel:
    """One operator on CUDA."""

    def __init__(self, name, namespace="aten"):
        base, _, overload = name.partition(".")
        self.name, self.operator = name, getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
        self.real = torch.library.get_kernel(self.operator, "CUDA")

    def __call__(self, keys, *args, **kwargs):
        if getattr(_thread, "rehearsing", False):
            return self.real.call_boxed(keys, *args, **kwargs)
        runtime.simulator_begin(f"{self.name} at {callers()}".encode())
        if self.name == "copy_" and isinstance(args[1], torch.Tensor) and args[0].is_cuda != args[1].is_cuda:
            return self.real.call_boxed(keys, *args, **kwargs)  # a real cudaMemcpyAsync, with its pinning and waits
        if self.name == "_foreach_copy_":
            for target, source in zip(args[0], args[1], strict=True):
                target.copy_(source, *args[2:], **kwargs)
            return None
        if REHEARSED.match(self.name):
            self.rehearse(keys, args, kwargs)
        call = HostCall(self.name, self.operator, args, kwargs)
        with torch._C._ExcludeDispatchKeyGuard(NO_CPU_AUTOCAST):
            return call.results_on_device(self.compute(call.args, call.kwargs, call.device))

    def rehearse(self, keys, args, kwargs):
        _thread.rehearsing = True
        runtime.simulator_rehearse(1)
        try:
            self.real.call_boxed(keys, *args, **kwargs)
        finally:
            _thread.rehearsing = False
            runtime.simulator_rehearse(0)

    def compute(self, args, kwargs, device):
        operator = self.operator
        # Only CUDA's softmax takes half inputs and gives floats.
        if self.name in ("_softmax", "_log_softmax") and args[2]:
            return operator(args[0].float(), args[1], False)
        if self.name in ("_softmax_backward_data", "_log_softmax_backward_data"):
            return operator(*args[:3], args[0].dtype).to(args[3])
        if self.name == "histc":  # Only CUDA's kernel takes integers.
            return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        if self.name.startswith(
            ("bitwise_", "remainder")
        ):  # a wrapped number arrives as a number, for another overload
            return operator.overloadpacket(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        # Drawn from the CUDA generator's seed and offset, so that saving and restoring its state has the real effect.
        generator = torch.cuda.default_generators[device.index]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**63)
            return operator(*args, **kwargs)


class HostCall:
    """A call's arguments with each CUDA tensor replaced by its CPU alias, and the way back for its results."""

    def __init__(self, name, operator, args, kwargs):
        self._name, self._devices, self._originals, self._unsized = name, set(), {}, []
        declared = operator._schema.arguments
        self._written = {it.name for it in declared if it.alias_info and it.alias_info.is_write}
        self.args = [self._on_host(it.name, value) for it, value in zip(declared, args, strict=False)]
        self.kwargs = {key: self._on_host(key, value, is_out=key in self._written) for key, value in kwargs.items()}
        if len(self._devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {self._devices}")
        self.device = self._devices.pop() if self._devices else torch.device("cuda", torch.cuda.current_device())

    def results_on_device(self, results):
        for resized, out in self._unsized:
            alias(out.resize_(resized.shape), writes=True).copy_(resized)
        return self._on_device(results)

    def _on_host(self, key, value, is_out=False):
        if type(value) in (list, tuple):
            return type(value)(self._on_host(key, item, is_out) for item in value)
        if not isinstance(value, torch.Tensor):
            return CPU if isinstance(value, torch.device) else value
        # CUDA kernels accept a CPU tensor only as a scalar that they read, or as an index.
        may_be_on_cpu = key not in self._written and (value.dim() == 0 or (key == "indices" and "index" in self._name))
        if value.is_cuda or not may_be_on_cpu:
            self._devices.add(value.device)
        if not value.is_cuda:
            return value
        if is_out and not value.numel():  # the kernel will resize it, which an alias cannot follow
            stand_in = torch.empty(0, dtype=value.dtype, device=CPU)
            self._unsized.append((stand_in, value))
        else:
            stand_in = alias(value, writes=key in self._written)
        self._originals[id(stand_in)] = value
        return stand_in

    def _on_device(self, value):
        if type(value) in (list, tuple):
            return type(value)(map(self._on_device, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._originals:
            return self._originals[id(value)]
        result = torch.empty_like(value, device=self.device)
        alias(result, writes=True).copy_(value)
        return result


def alias(tensor, writes):
    """A CPU tensor on a CUDA tensor's memory. The access is reported to the device."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = tensor.untyped_storage()
    if (tensor.storage_offset() + span) * tensor.element_size() > storage.nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered: the tensor's storage was freed")
    stream = torch._C._cuda_getCurrentRawStream(tensor.device.index)
    runtime.simulator_access(tensor.data_ptr(), span * tensor.element_size(), writes, stream)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def callers():
    """The two innermost lines that led to this operator."""
    places, frame = [], sys._getframe()
    while frame and len(places) < 2:
        if is_telling(frame.f_code.co_filename):
            places.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(places)


@functools.cache
def is_telling(file):
    return not PLUMBING.search(file)

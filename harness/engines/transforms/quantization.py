"""`lora.quantize=nf4`: keeps the linear layers of LoRA's base in 4 bits, with the values that bitsandbytes gives them.

*LoRA's base* is the frozen, pretrained part of the model. A weight is cut into *blocks* of 64 consecutive elements. A
block is stored as one row of 36 bytes: 32 bytes of 4-bit codes, and an fp32 scale. The engine shards and gathers those
rows like any frozen weight, so no block is ever divided between two ranks. The bytes are viewed in the run's dtype,
since FSDP2 needs one dtype in a parameter group.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from harness.engines.boxes import Region
from harness.engines.layout import Layout, ParamInfo
from harness.engines.shards import Shard
from harness.errors import Refusal, listing
from harness.parallel.forwards import has_replaced_forward, replace_forward

BLOCK = 64
_CODE_BYTES, _ROW_BYTES = 32, 36


def pack(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Quantise `values`, and return a row for each block, viewed as `dtype`. Zeros fill up a short last block."""
    flat = nn.functional.pad(values.reshape(-1).float(), (0, -values.numel() % BLOCK))
    if not len(flat):
        return flat.new_empty(packed_shape(0, dtype), dtype=dtype)
    codes, state = _library().quantize_4bit(flat, blocksize=BLOCK, quant_type="nf4")
    return torch.cat([codes.view(-1, _CODE_BYTES), state.absmax.view(-1, 1).view(torch.uint8)], 1).view(dtype)


def unpack(rows: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return the rounded values that `pack` has put into `rows`, in this `shape` and `dtype`."""
    if not rows.numel():
        return rows.new_empty(shape, dtype=dtype)
    library, raw = _library(), rows.view(torch.uint8).view(-1, _ROW_BYTES)
    scales = raw[:, _CODE_BYTES:].reshape(-1).view(torch.float32)
    state = library.QuantState(scales, torch.Size([len(raw), BLOCK]), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    values = library.dequantize_4bit(raw[:, :_CODE_BYTES].reshape(-1, 1), state)
    return values.view(-1)[: shape.numel()].view(shape)


def rounded(values: Tensor) -> Tensor:
    """Return `values` after quantisation and dequantisation, in fp32."""
    return unpack(pack(values, torch.float32), values.shape, torch.float32)


def packed_shape(numel: int, dtype: torch.dtype) -> torch.Size:
    """Return the shape of what `pack` gives for `numel` values and this `dtype`."""
    return torch.Size([-(-numel // BLOCK), _ROW_BYTES // dtype.itemsize])


def quantize_base(layout: Layout) -> None:
    """Prepare each plain `nn.Linear` of LoRA's base for a 4-bit weight.

    The weight is marked as quantised in `layout`, so that the engine later stores it as packed rows. The layer gets a
    forward that unpacks those rows. As in transformers, the head and tied weights are not quantised.

    Raises:
        Refusal: bitsandbytes is not installed, or the base has no layer to quantise.
    """
    _library()
    models = [module for module in layout.root.module.modules() if hasattr(module, "get_output_embeddings")]
    heads = [model.get_output_embeddings() for model in models]  # type: ignore[operator]
    for param in layout.params:
        (layer, attribute), *tied = param.sites
        is_plain = type(layer) is nn.Linear and not has_replaced_forward(layer) and attribute == "weight"
        is_head = layer in heads or layer is getattr(heads[0] if heads else None, "base_layer", None)
        if param.is_base and is_plain and not (tied or is_head):
            param.is_quantized = True
            replace_forward(layer, partial(_forward, param))
    if not any(param.is_quantized for param in layout.params):
        raise Refusal("lora.quantize is set, but the frozen base has no nn.Linear besides its head.", "Leave it out.")


def require_whole_blocks(layout: Layout) -> None:
    """Refuse a `layout` in which tensor parallelism would cut through the blocks of a quantised weight."""
    misfits = []
    for param in layout.params:
        if param.is_quantized and (cut := param.cut):
            run = cut.spans(param.shape)[0][1] * param.shape[cut.dim + 1 :].numel()  # consecutive elements on a rank
            if run % BLOCK:
                misfits.append(param.name)
    if misfits:
        raise Refusal(
            f"engine.tp_size would cut {listing(misfits, 2)} inside the blocks of {BLOCK} weights that NF4 scales.",
            "Use a smaller engine.tp_size, or leave out lora.quantize.",
        )


class QuantizedShard(Shard):
    """This rank's `region` of a quantised `param`, which the engine keeps as the packed `rows`.

    `replica_index` and `replica_count` are as in `Shard`.
    """

    rows: Tensor

    def __init__(self, param: ParamInfo, region: Region, rows: Tensor, replica_index: int, replica_count: int) -> None:
        vars(self).update(
            param=param, region=region, rows=rows, replica_index=replica_index, replica_count=replica_count
        )

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        """A flat fp32 copy of the rounded weights in the region. Writing to the copy changes nothing."""
        return unpack(self.rows, torch.Size([self.region.numel]), torch.float32)

    @property
    def nbytes(self) -> int:
        """The memory that the packed rows take."""
        return self.rows.nbytes

    @contextmanager
    def writing(self) -> Iterator[Tensor]:
        """Yield an uninitialised fp32 tensor for the caller to fill, and then store its content in 4 bits."""
        yield (values := self.rows.new_empty(self.region.numel, dtype=torch.float32))
        self.rows.copy_(pack(values, self.rows.dtype).view(-1))

    def rounded(self, values: Tensor) -> Tensor:
        """Return `values` after quantisation and dequantisation. They must begin at the start of a block."""
        return rounded(values)


def _forward(param: ParamInfo, input: Tensor) -> Tensor:
    """Run a quantised layer, in the dtype that its packed rows are viewed in."""
    layer: Any = param.sites[0][0]
    output = _QuantizedLinear.apply(input.to(layer.weight.dtype), layer.weight, param.local_shape)  # type: ignore[no-untyped-call]
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


class _QuantizedLinear(torch.autograd.Function):
    """A product with a frozen weight. Backward unpacks the weight again, so only its packed rows are ever kept."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, rows: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = shape
        return nn.functional.linear(input, unpack(rows, shape, input.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient @ unpack(ctx.saved_tensors[0], ctx.shape, gradient.dtype), None, None


def _library() -> Any:
    try:
        return import_module("bitsandbytes.functional")
    except ImportError:
        raise Refusal("NF4 weights need bitsandbytes.", "Install the qlora extra: pip install bitsandbytes.") from None

"""`precision=float8`: runs the large linear layers through torchao, with one scale for each row.

A rank computes each scale from the values that it holds, so the scale may depend on how the batch or the layer is
divided among the ranks. But the row scales are powers of two, and scaling by a power of two hardly changes how a value
is rounded. So a matrix product hardly depends on that division. With one scale for a whole tensor, it would.

Importing this module imports torchao.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

from harness.compat.torch_names import module_hooks
from harness.engines.layout import repeated_blocks
from harness.errors import Refusal
from harness.parallel.forwards import has_replaced_forward

_MULTIPLE = 16  # The float8 kernels need both sizes of a weight to be multiples of this.


class AutocastFloat8Linear(Float8Linear):
    """torchao's float8 layer, with its input cast to bf16. torchao makes that cast under CUDA's autocast only."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the layer's output for `input`, in bf16."""
        return super().forward(input.to(torch.bfloat16))


def convert(model: nn.Module, emulates: bool, tp_size: int) -> str:
    """Replace the linear layers in the blocks of `model` with float8 layers, and return a note that counts them.

    The new layers have the same parameters. The head and other layers outside the blocks, LoRA's adapters, routers, and
    layers with a hook stay in bf16.

    Args:
        model: The model, which is changed in place.
        emulates: Whether to multiply the rounded values in fp32, for hardware that has no float8 units.
        tp_size: `engine.tp_size`. A layer's sizes must suit the kernels even after it is split.

    Raises:
        Refusal: None of the model's layers can compute in float8.
    """
    blocks = tuple(f"{path}." for path in repeated_blocks(model)) or ("",)

    def is_suited(layer: nn.Module, path: str) -> bool:
        if type(layer) is not nn.Linear or module_hooks(layer) or has_replaced_forward(layer):
            return False
        is_aligned = not (layer.in_features % (_MULTIPLE * tp_size) or layer.out_features % (_MULTIPLE * tp_size))
        is_adapter_or_router = ".lora_" in path or path.endswith((".gate", ".router"))
        return is_aligned and f"{path}.".startswith(blocks) and not is_adapter_or_router

    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=emulates, pad_inner_dim=True)
    convert_to_float8_training(model, config=config, module_filter_fn=is_suited)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    converted = [layer for layer in layers if isinstance(layer, Float8Linear)]
    if not converted:
        raise Refusal(
            f"precision=float8, but no nn.Linear in the model's blocks has sizes that {_MULTIPLE * tp_size} divides.",
            "Use precision=bf16.",
        )
    for layer in converted:
        layer.__class__ = AutocastFloat8Linear
    return f"{len(converted)} of the model's {len(layers)} linear layers compute in float8, and all else in bf16"

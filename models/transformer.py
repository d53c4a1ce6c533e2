"""The pre-norm transformer block that the GPT and the ViT share."""

import torch
from torch import Tensor, nn

# How `engine.tp_size` splits a stack of blocks. The layer `qkv` joins the query, key and value projections, and each of
# the three is split by heads.
TP_PLAN = {
    "blocks.*.attention.qkv": "qkv_colwise",
    "blocks.*.attention.out": "rowwise",
    "blocks.*.mlp.0": "colwise",
    "blocks.*.mlp.2": "rowwise",
}


class KeyValueCache:
    """The keys and values of the tokens that the blocks have seen, so that the blocks need to run only new tokens.

    Attributes:
        mask: Says which tokens each new token attends to, in the shape (batch, 1, new tokens, all tokens). The caller
            sets the mask before each run of the blocks.
    """

    def __init__(self) -> None:
        self.mask: Tensor | None = None
        self._entries: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def get_seq_length(self) -> int:
        """Return the number of tokens seen. The method has the name that transformers' caches use."""
        return min((key.shape[2] for key, _ in self._entries.values()), default=0)

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new tokens' `key` and `value` to those of the attention `layer`, and return all of them."""
        if earlier := self._entries.get(layer):
            key, value = torch.cat([earlier[0], key], 2), torch.cat([earlier[1], value], 2)
        self._entries[layer] = key, value
        return key, value


class DotProductAttention(nn.Module):
    """The only part of a block that mixes tokens. `dropout` and `causal` are as in `Attention`."""

    def __init__(self, dropout: float, causal: bool) -> None:
        super().__init__()
        self.dropout, self.causal = dropout, causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend with `query`, `key` and `value`. They and the result have the shape (batch, heads, length, size).

        A `mask` takes the place of the causal one.
        """
        dropout, is_causal = self.dropout if self.training else 0.0, self.causal and mask is None
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal)


class Attention(nn.Module):
    """Multi-head self-attention.

    Args:
        width: The size of the input and output features.
        heads: The number of attention heads.
        dropout: The dropout probability of the attention weights.
        causal: Whether a position attends only to itself and earlier positions.

    Raises:
        ValueError: `width` is not a multiple of `heads`.
    """

    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"the width, {width}, must be a multiple of the number of heads, {heads}")
        self.heads, self.head_dim = heads, width // heads
        self.qkv = nn.Linear(width, 3 * width)
        self.core = DotProductAttention(dropout, causal)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        """Return the attention's output for `x`. Both have the shape (batch, length, width).

        With a `cache`, `x` has only the tokens that follow the cached ones.
        """
        query, key, value = (part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        context = (key, value) if cache is None else (*cache.extend(self, key, value), cache.mask)
        return self.out(self.core(query, *context).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Attention and an MLP, each with a LayerNorm before it and a residual connection around it.

    `width`, `heads`, `dropout` and `causal` are as in `Attention`. The dropout also applies to both residual branches.
    """

    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout, causal)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        """Return the block's output for `x`. Both have the shape (batch, length, width). `cache` is for sampling."""
        normed = self.attention_norm(x)
        x = x + self.dropout(self.attention(normed) if cache is None else self.attention(normed, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


def stack(layers: int, width: int, heads: int, dropout: float, causal: bool) -> nn.Sequential:
    """Return `layers` blocks in sequence. `width`, `heads`, `dropout` and `causal` are as in `Block`.

    The blocks are initialised as in GPT-2: the deeper the stack, the smaller the weights that write to the residual
    stream.
    """
    blocks = nn.Sequential(*(Block(width, heads, dropout, causal) for _ in range(layers)))
    for name, module in blocks.named_modules():
        if isinstance(module, nn.Linear):
            residual = name.endswith(("attention.out", "mlp.2"))
            nn.init.normal_(module.weight, std=0.02 / (2 * layers) ** 0.5 if residual else 0.02)
            nn.init.zeros_(module.bias)
    return blocks

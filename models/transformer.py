"""The pre-norm transformer block that the GPT and the ViT share."""

from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"the width, {width}, must be a multiple of the number of heads, {heads}")
        self.heads, self.dropout, self.causal = heads, dropout, causal
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (it.unflatten(2, (self.heads, -1)).transpose(1, 2) for it in self.qkv(x).chunk(3, dim=2))
        dropout = self.dropout if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout, causal)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


def stack(layers: int, width: int, heads: int, dropout: float, causal: bool) -> nn.Sequential:
    """Initialised as GPT-2 is: what writes to the residual stream starts smaller the deeper the stack."""
    blocks = nn.Sequential(*(Block(width, heads, dropout, causal) for _ in range(layers)))
    for name, module in blocks.named_modules():
        if isinstance(module, nn.Linear):
            residual = name.endswith(("attention.out", "mlp.2"))
            nn.init.normal_(module.weight, std=0.02 / (2 * layers) ** 0.5 if residual else 0.02)
            nn.init.zeros_(module.bias)
    return blocks

"""A GPT with learned positions and a head tied to its embedding."""

from torch import Tensor, nn

from .transformer import stack


class GPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, layers: int, width: int, heads: int, dropout: float = 0.0):
        super().__init__()
        self.vocab_size = vocab_size
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.blocks = stack(layers, width, heads, dropout, causal=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def get_output_embeddings(self) -> nn.Linear:
        """The head, under the name that transformers gives it."""
        return self.head

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

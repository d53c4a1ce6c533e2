"""A GPT with learned positions and a head tied to its embedding."""

from torch import Tensor, nn

from .transformer import TP_PLAN, stack


class GPT(nn.Module):
    """A decoder-only transformer language model.

    Args:
        vocab_size: The number of different tokens.
        seq_len: The length of the longest sequence.
        layers: The number of transformer blocks.
        width: The size of the embeddings and of the residual stream.
        heads: The number of attention heads.
        dropout: The dropout probability inside the blocks.
    """

    tp_plan = TP_PLAN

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

    def get_input_embeddings(self) -> nn.Embedding:
        """Return the tokens' embedding. The method has the name that transformers' models use."""
        return self.tokens

    def get_output_embeddings(self) -> nn.Linear:
        """Return the head. The method has the name that transformers' models use."""
        return self.head

    def forward(self, tokens: Tensor) -> Tensor:
        """Return logits of shape (batch, length, vocabulary) for the token that follows each of `tokens`."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

"""A GPT with learned positions and a head tied to its embedding."""

from typing import Any

import torch
from torch import Tensor, nn

from .sampling import sample
from .transformer import TP_PLAN, KeyValueCache, stack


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

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **settings: Any) -> Tensor:
        """Continue the prompts `input_ids`, and return them with their new tokens.

        `attention_mask` and the `settings` are as in `sampling.sample`. Once a text is longer than `seq_len`, each new
        token is predicted from the last `seq_len` tokens, without the cache.
        """
        cache, context = KeyValueCache(), self.positions.num_embeddings

        def next_logits(tokens: Tensor, mask: Tensor) -> Tensor:
            if tokens.shape[1] > context:
                return self._next_logits(tokens[:, -context:], mask[:, -context:], KeyValueCache())
            return self._next_logits(tokens, mask, cache)

        return sample(next_logits, input_ids, attention_mask, **settings)

    def _next_logits(self, tokens: Tensor, mask: Tensor, cache: KeyValueCache) -> Tensor:
        """Return the logits for the token that follows `tokens`.

        The model runs only on the tokens that the `cache` does not hold yet. `mask` is false at padding.
        """
        seen, columns = cache.get_seq_length(), torch.arange(tokens.shape[1], device=tokens.device)
        rows = columns[seen:, None]
        # Padding attends to itself, since a row of the mask that is all false would give NaN.
        cache.mask = (mask[:, None, None] & (columns <= rows)) | (columns == rows)
        x = self.tokens(tokens[:, seen:]) + self.positions((mask.cumsum(1)[:, seen:] - 1).clamp(min=0))
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x[:, -1:]))[:, 0]

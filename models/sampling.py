"""Sampling from a causal language model, one token after another."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


@torch.no_grad()
def sample(
    next_logits: Callable[[Tensor, Tensor], Tensor],
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int = 20,
    do_sample: bool = False,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    synced_gpus: bool = False,
) -> Tensor:
    """Continue some prompts, and return them with their new tokens. The arguments have transformers' names.

    Args:
        next_logits: Takes the tokens so far and their mask, and returns each row's logits for its next token.
        input_ids: The prompts, padded on the left.
        attention_mask: 0 at the padding, and 1 elsewhere. None means that there is no padding.
        max_new_tokens: The most tokens to add.
        do_sample: Whether to draw each token at random. Otherwise the likeliest one is taken.
        temperature: The logits are divided by this before a draw.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the smallest set of likeliest tokens whose probabilities add up to at least this.
        eos_token_id: The tokens that end a row. A row that has ended repeats its last token.
        synced_gpus: Whether to go on until the rows of all ranks have ended. A sharded model needs this, because all
            ranks must take part in each forward.
    """
    tokens = input_ids
    mask = torch.ones_like(tokens, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    ends = torch.tensor([] if eos_token_id is None else eos_token_id, dtype=torch.long, device=tokens.device)
    has_ended = mask.new_zeros(len(tokens))
    for _ in range(max_new_tokens):
        logits = next_logits(tokens, mask).float()
        chosen = _draw(logits / temperature, top_k, top_p) if do_sample else logits.argmax(1)
        chosen = torch.where(has_ended, tokens[:, -1], chosen)
        tokens, mask = torch.cat([tokens, chosen[:, None]], 1), torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        if ends.numel():
            has_ended = torch.isin(chosen, ends)
            unfinished = (~has_ended).sum()
            if synced_gpus:
                dist.all_reduce(unfinished)
            if not unfinished:
                break
    return tokens


def _draw(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(min(top_k, logits.shape[1])).values[:, -1:], -torch.inf)
    probabilities = logits.softmax(1)
    if top_p is not None and top_p < 1:
        ordered, order = probabilities.sort(1, descending=True)
        is_beyond = ordered.cumsum(1) - ordered > top_p
        probabilities = probabilities.scatter(1, order, ordered.masked_fill(is_beyond, 0))
    return torch.multinomial(probabilities, 1)[:, 0]

"""`data=chat`: conversations and preference pairs, tokenized through a model's chat template.

A record passes through these modules in order: `records` parses it into messages, `masking` tokenizes them and finds
the tokens to train on, `completeness` checks that nothing was lost, `corpus` caches the tokens, and `datasets` serves
them as samples.
"""

from harness.data.chat.datasets import chat

__all__ = ["chat"]

"""`data=chat`: conversations and preference pairs, through a model's chat template."""

from harness.data.chat.datasets import chat

__all__ = ["chat"]

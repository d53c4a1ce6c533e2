"""Labels, padding and switches that a language model's loss or generation must not take for something else."""

import pytest
import torch
from harness.models.gpt import GPT

import harness


def test_a_label_of_minus_one_fails_with_a_large_vocabulary_too():
    model, tokens = GPT(8192, 4, 1, 8, 2), torch.tensor([[5, 6, 7]])
    assert harness.token_losses(model, tokens, torch.tensor([[5, -100, -100]]))[0, 1:].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="out of bounds"):
        harness.token_losses(model, tokens, torch.tensor([[5, -1, -1]]))

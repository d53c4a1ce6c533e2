"""Labels, padding and switches that a language model's loss or generation must not take for something else."""

import pytest
import torch
from harness.models.gpt import GPT

import harness
from harness import Refusal
from harness.init import key_value_cache
from harness.tasks import generation
from tests.pretrained import tiny


def test_a_label_of_minus_one_fails_with_a_large_vocabulary_too():
    model, tokens = GPT(8192, 4, 1, 8, 2), torch.tensor([[5, 6, 7]])
    assert harness.token_losses(model, tokens, torch.tensor([[5, -100, -100]]))[0, 1:].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="out of bounds"):
        harness.token_losses(model, tokens, torch.tensor([[5, -1, -1]]))


def test_a_repetition_penalty_does_not_see_the_padding():
    model, generator = (
        tiny.language_model(),
        generation.Generation({"max_new_tokens": 4, "repetition_penalty": 9.0}, []),
    )
    model.lm_head.bias = torch.nn.Parameter(torch.tensor([9.0] + [0.0] * 319))  # Token 0 is by far the likeliest.
    batch = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 9]]), "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]])}
    alone = {key: value[1:] for key, value in batch.items()}
    together, alone = (
        generator.complete(model, generation.decoder_prompts(it, True), {}, False)[0] for it in (batch, alone)
    )
    assert together[1] == alone[0] and alone[0][0] == 0


def test_do_sample_must_be_a_boolean():
    with pytest.raises(Refusal, match="task.generate.do_sample"):
        generation.Generation({"do_sample": "no"}, [])


def test_the_cache_stays_off_under_checkpointing_whatever_a_wrapper_passes():
    model = tiny.language_model()
    key_value_cache.disable_with_gradients(model)
    assert [model(torch.tensor([[5, 6]]), use_cache=flag).past_key_values for flag in (None, True)] == [None, None]

"""What scripts do with a transformers model gives one process's result on divided tokens, or is refused."""

import pytest
import torch
from torch import nn

from harness import Refusal, Trainer
from tests.parallel.cases import published
from tests.running import on_ranks

TOKENS = torch.arange(3, 15).view(2, 6)


def llama():
    return published("llama", attn_implementation="eager")


def step(model, loss, size="cp_size"):
    job = Trainer(model, engine={"name": "fsdp2", size: 2}, trainer={"check_first_step": False})
    return job.step(TOKENS, loss=loss).loss


def plain_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def test_transformers_own_checkpointing_is_refused():
    def checkpointing():
        (model := llama()).gradient_checkpointing_enable({"use_reentrant": True})
        return model

    with pytest.raises(Refusal, match="engine.activation_checkpointing"):
        on_ranks(2, step, checkpointing, plain_loss)


def test_a_gradient_that_the_loss_takes_through_the_blocks_is_refused():
    def adversarial(model, tokens):
        embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
        (gradient,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=tokens).loss, embedded)
        return model(inputs_embeds=embedded + gradient.sign(), labels=tokens).loss

    with pytest.raises(Refusal, match="only a part of the gradient"):
        on_ranks(2, step, llama, adversarial)


@pytest.mark.parametrize("size", ["cp_size", "tp_size"])
def test_attention_weights_are_refused(size):
    def loss(model, tokens):
        return sum(weights.square().mean() for weights in model(tokens, output_attentions=True).attentions)

    with pytest.raises(Refusal, match="output_attentions"):
        on_ranks(2, step, llama, loss, size)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = llama().model

    def forward(self, tokens):
        _, states = self.body(tokens, output_hidden_states=True, return_dict=False)[:2]
        return sum(hidden[:, -1].square().mean() for hidden in states)


def test_a_model_inside_a_wrapper_has_its_tokens_divided():
    def run():
        job, plain, lengths = Trainer(Scorer, engine={"name": "fsdp2", "cp_size": 2}), Scorer(), []
        plain.load_state_dict(job.state_dict())
        plain.body.config.use_cache = False
        job.model.body.layers[0].mlp.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
        job.step(TOKENS, loss=lambda model, tokens: model(tokens))
        plain.load_state_dict(job.state_dict())
        assert job.step(TOKENS, loss=lambda model, tokens: model(tokens)).loss == pytest.approx(plain(TOKENS).item())
        return lengths[-1]

    assert on_ranks(2, run) == [3, 3]


class Continues(nn.Module):
    def __init__(self, is_frozen):
        super().__init__()
        self.lm, self.scale = llama().requires_grad_(not is_frozen), nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        cache = self.lm(tokens[:, :3]).past_key_values
        return self.lm(tokens[:, 3:], past_key_values=cache).logits.square().mean() * self.scale


def test_a_wrapped_model_never_loses_its_context_in_silence():
    def run(is_frozen, checkpoints):
        job = Trainer(lambda: Continues(is_frozen), engine={"name": "fsdp2", "activation_checkpointing": checkpoints})
        return job.step(TOKENS, loss=lambda model, tokens: model(tokens)).loss

    assert on_ranks(1, run, True, True) == on_ranks(1, run, True, False)
    with pytest.raises(Refusal, match="key-value cache"):
        on_ranks(1, run, False, True)

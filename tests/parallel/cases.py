"""Tiny models, and the comparison of a few steps on a mesh with plain PyTorch."""

import itertools
import time
from functools import partial

import torch
import torch.nn.functional as F
import transformers.modeling_utils  # now, so that each forked rank need not import it
from harness.models.gpt import GPT
from torch import nn
from torch.utils.data import Dataset, default_collate

from harness import Trainer
from harness.distributed.world import current_world
from harness.engines.shards import gather_whole
from harness.training.trainer import CommandTrainer, components_of
from tests import reference
from tests.running import assert_close

VOCABULARY, BATCH = 37, 5
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2, "max_position_embeddings": 64}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 30}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ADAMW = partial(reference.adamw, eps=1e-3)  # the keys' biases have no gradient but rounding errors


def published(kind, **config):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | config))


MODELS = {
    "gpt": partial(GPT, VOCABULARY, 16, 2, 16, 4),
    "llama": partial(published, "llama"),
    "qwen3": partial(published, "qwen3", tie_word_embeddings=True),
    "qwen3_moe": partial(published, "qwen3_moe", **EXPERTS),
}


class Texts(Dataset):
    """Sequences of a length that no group size divides, with unequal numbers of targets."""

    def __init__(self, count=23, length=11, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randint(VOCABULARY, (count, length), generator=generator)
        self.labels = (self.inputs * 3 + 1) % VOCABULARY
        self.labels[torch.arange(length) > torch.randint(length, (count, 1), generator=generator)] = -100

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def logits_of(model, inputs):
    output = model(**inputs, use_cache=False) if isinstance(inputs, dict) else model(inputs)
    return getattr(output, "logits", output)


def plain_loss(model, samples, **options):
    inputs, targets = default_collate(samples)
    return F.cross_entropy(logits_of(model, inputs).flatten(0, -2), targets.flatten(), **options)


class UsersBlock(nn.Module):
    """Its norm over each head sees only some heads on a rank, so its gradient is right only as a sum over the ranks."""

    def __init__(self, dropout):
        super().__init__()
        self.qkv, self.head_norm, self.out = nn.Linear(16, 48), nn.LayerNorm(4), nn.Linear(16, 16)
        self.up, self.down, self.dropout = nn.Linear(16, 32), nn.Linear(16, 16), nn.Dropout(dropout)

    def forward(self, x):
        query, key, value = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(self.head_norm(query), key, value, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        gate, values = self.up(x).chunk(2, -1)
        return x + self.down(self.dropout(F.silu(gate) * values))


class UsersModel(nn.Module):
    PLAN = {"qkv": "qkv_colwise", "out": "rowwise", "blocks.*.up": "packed_colwise", "down": "rowwise"}

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.blocks = nn.Sequential(UsersBlock(dropout), UsersBlock(dropout))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def trainer(model, engine, task="causal_lm", optimizer=ADAMW, in_script=False, **settings):
    """By default the Trainer is a command's, so that a standard model runs with no watch on its parameters."""
    limits = {"batch_size": BATCH, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5}
    settings["trainer"] = limits | settings.get("trainer", {})
    return (Trainer if in_script else CommandTrainer)(model, task, optimizer, engine=engine, **settings)


def train_to(job, step, data=None):
    return [job.step(batch) for batch in itertools.islice(job.batches(data or Texts()), step - job.steps)]


def plain_twin(model, job):
    twin = model()
    twin.load_state_dict(job.state_dict())
    return twin


def plain_steps(model, steps, data=None, optimizer=ADAMW, loss_of=plain_loss):
    """Train `model` in place, and return each step's loss and gradient norm."""
    built, results = reference.optimizer_of(model, optimizer), []
    for samples in itertools.islice(reference.in_order(data or Texts(), BATCH), steps):
        loss = loss_of(model, samples)
        loss.backward()
        results += [loss.item(), float(nn.utils.clip_grad_norm_(model.parameters(), 0.5))]
        built.step()
        built.zero_grad()
    return results


def assert_trains_as_one_process(model, engine, data=None, tolerance=1e-5, loss_of=plain_loss, **settings):
    """Collective. Compare three steps and a validation with plain PyTorch, and return the Trainer."""
    job, data = trainer(model, engine, **settings), data or Texts()
    twin = plain_twin(model, job)
    stats = [value for step in train_to(job, 3, data) for value in (step.loss, step.grad_norm)]
    expected = plain_steps(twin, 3, data, settings.get("optimizer", ADAMW), loss_of)
    torch.testing.assert_close(stats, expected, rtol=10 * tolerance, atol=tolerance)
    assert_close(job.state_dict(), twin.state_dict(), tolerance)
    metrics, samples = job.validate(data), [data[index] for index in range(len(data))]
    with torch.no_grad():
        loss = plain_loss(twin.eval(), samples).item()
    assert abs(metrics["val/loss"] - loss) < 10 * tolerance and metrics["val/samples"] == len(data)
    return job


def whole_gradients(job):
    """Collective. Call it in `on_before_update`."""
    parts = components_of(job)
    own = {shard.name: values for shard, values in parts.loop.updater.optimizer.gradients}
    return {
        shard.name: gather_whole(shard, own.get(shard.name, shard.values), current_world())
        for shard in parts.engine.shards
    }


class HangsInABlock:
    def on_step_end(self, trainer, stats):
        if trainer.rank == 2:
            trainer.model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: time.sleep(600))

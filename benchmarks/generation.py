"""Generation on 2 sharded ranks, against transformers on 2 whole models: python -m benchmarks.generation"""

import statistics
import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers

from benchmarks.ratios import median_with_interval
from benchmarks.running import table
from harness.cli import jobs
from harness.tasks.causal_lm import CausalLM
from harness.training.trainer import CommandTrainer, components_of
from tests.running import on_ranks

PROMPTS, BATCH, LENGTH, NEW_TOKENS, ROUNDS = 32, 8, 32, 32, 9  # The batch is each rank's.
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "num_attention_heads": 8}


def llama() -> Any:
    config = transformers.LlamaConfig(vocab_size=8192, eos_token_id=None, pad_token_id=0, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config)


def compare(engine: str, unshards: bool | None) -> list[str]:
    """Time what `task.generate` adds to a validation: gathering the weights, generating, and scoring the texts."""
    tokens = torch.randint(8192, (PROMPTS, 2 * LENGTH + 1), generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:])
    task, limits = (
        CausalLM(generate={"max_new_tokens": NEW_TOKENS}),
        {"val_batch_size": BATCH, "unshard_to_generate": unshards},
    )
    job = CommandTrainer(llama, task, engine=engine, trainer=limits)
    (model := llama().eval()).load_state_dict(job.state_dict())
    evaluator, seconds = components_of(job).loop.evaluator, []
    add_texts = evaluator._add_texts

    def timed(work: Any, *arguments: Any) -> None:
        dist.barrier()
        started = time.perf_counter()
        work(*arguments)
        dist.barrier()
        seconds.append(time.perf_counter() - started)

    def by_transformers() -> None:
        for prompts in tokens[:, :LENGTH].split(BATCH)[job.rank :: 2]:
            model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=NEW_TOKENS, do_sample=False)

    evaluator._add_texts = partial(timed, add_texts)
    for _ in range(ROUNDS + 1):
        job.validate(data)
        timed(by_transformers)
    ours, theirs = seconds[2::2], seconds[3::2]
    ratio = median_with_interval([own / other for own, other in zip(ours, theirs, strict=True)])
    return [f"{statistics.median(ours):.2f}", f"{statistics.median(theirs):.2f}", ratio]


if __name__ == "__main__":
    jobs.preload()
    rows: list[list[object]] = [
        [engine, "In lockstep" if unshards is False else "Gathered once", *on_ranks(2, compare, engine, unshards)[0]]
        for engine, unshards in (("fsdp2", None), ("fairscale", None), ("fsdp2", False))
    ]
    print(table(["Engine", "Weights", "Seconds", "transformers", "Ratio"], rows))

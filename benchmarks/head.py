"""Memory and time of a 50,304-word head, whole and in chunks: python -m benchmarks.head [--wide | --architectures]"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from harness.models.gpt import GPT

import harness
from benchmarks import zoo
from benchmarks.ratios import median_with_interval
from benchmarks.running import table
from benchmarks.turns import stay_on_one_core
from harness.cli import jobs
from harness.errors import first_line
from harness.tasks import deferred_logits
from harness.tasks.causal_lm import CausalLM
from tests.running import on_ranks

WORDS, ROWS, LENGTH, ROUNDS = 50304, 4, 256, 7
WIDTH = 768 if "--wide" in sys.argv else 64  # wide, as GPT-2 is: its matrix products then take most of the time


def published(kind: str) -> Any:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, num_key_value_heads=2, head_dim=32, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


MODELS = {
    "Built-in GPT": partial(GPT, WORDS, LENGTH, 2, WIDTH, 2),
    "Llama": partial(published, "llama"),
    "Gemma 2, which caps its logits": partial(published, "gemma2"),
}


def copies_at_peak(work: Callable[[], Any]) -> float:
    """All that torch's allocator holds beyond what it held before, in fp32 copies of the logits."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((it.start_ns(), it.nbytes()) for it in profile.profiler.kineto_results.events() if it.nbytes())
    return float(torch.tensor([size for _, size in events]).cumsum(0).max()) / (4 * WORDS * ROWS * LENGTH)


def compare(name: str, z_loss: float) -> list[list[object]]:
    stay_on_one_core()
    tokens = torch.randint(WORDS, (ROWS, LENGTH + 1))
    batch, settings = (tokens[:, :-1], tokens[:, 1:]), {"engine": "ddp", "trainer": {"batch_size": ROWS}}
    pair = [harness.Trainer(MODELS[name], CausalLM(chunked_loss=it, z_loss=z_loss), **settings) for it in (False, True)]
    whole, chunked = ([it.step(batch).loss for _ in range(2)] for it in pair)
    assert max(abs(one - other) for one, other in zip(whole, chunked, strict=True)) < 1e-5
    rows: list[list[object]] = []
    for phase, works in {
        "training": [partial(it.step, batch) for it in pair],
        "validation": [partial(it.validate, list(zip(*batch, strict=True))) for it in pair],
    }.items():
        if z_loss and phase == "validation":  # Validation has no z-loss.
            continue
        ratios = []
        for number in range(ROUNDS):
            seconds = [0.0, 0.0]
            for which in (number % 2, 1 - number % 2):
                started = time.perf_counter()
                works[which]()
                seconds[which] = time.perf_counter() - started
            ratios.append(seconds[1] / seconds[0])
        rows.append(
            [
                name,
                f"{phase}, with a z-loss" if z_loss else phase,
                *(f"{copies_at_peak(it):.2f}" for it in works),
                median_with_interval(ratios),
            ]
        )
    return rows


def try_architectures() -> None:
    """For each language model of transformers that can be made tiny: are its loss and gradients the same?"""
    outcomes = Counter[str]()
    for architecture in (it for it in zoo.architectures() if it.takes == "tokens"):
        tokens = architecture.inputs(0)

        def outcome(model: Any, task: CausalLM, tokens: torch.Tensor = tokens) -> tuple[Any, str]:
            torch.manual_seed(0)
            loss = task.loss(model, (tokens, tokens.flip(1)))
            loss = loss["loss"] if isinstance(loss, dict) else loss
            trained = [it for it in model.parameters() if it.requires_grad]
            return loss, torch.autograd.grad(loss, trained, materialize_grads=True)

        try:
            expected = outcome(model := architecture.build().eval(), CausalLM(chunked_loss=False))
        except Exception:
            outcomes["not built"] += 1
            continue
        rows = mock.patch.object(CausalLM, "_rows", autospec=True, side_effect=CausalLM._rows)
        try:
            with mock.patch.object(deferred_logits, "SMALLEST_VOCABULARY", 1), rows as whole:
                torch.testing.assert_close(outcome(model, CausalLM()), expected, rtol=1e-3, atol=1e-5)
            verdict = "the same, with whole logits" if whole.called else "the same in chunks"
        except Exception as error:
            verdict = "WRONG"
            print(architecture.name, first_line(error), flush=True)
        outcomes[verdict] += 1
    print(table(["Outcome", "Architectures"], [list(it) for it in outcomes.items()]))


if __name__ == "__main__":
    jobs.preload()
    if "--architectures" in sys.argv:
        try_architectures()
    else:
        rows = [
            row
            for name in MODELS
            for z_loss in (0, 1e-4)
            for row in on_ranks(1, compare, name, z_loss, timeout_s=1200)[0]
        ]
        print(table(["Model", "In", "Copies, whole", "In chunks", "Time, chunks / whole"], rows))

"""Tensor, context and expert parallelism, and NF4: python -m benchmarks.parallel [memory] [speed] [architectures]

All run on 2 CPU ranks. The hand-written loops are in parallel_rivals.py.
"""

import contextlib
import copy
import gc
import io
import itertools
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import default_collate

from benchmarks import parallel_rivals, zoo
from benchmarks.memory import allocator_peak
from benchmarks.parallel_rivals import BATCH, LENGTH, VOCABULARY
from benchmarks.ratios import median_with_interval
from benchmarks.running import start_command, start_ranks, table
from benchmarks.turns import Job, after_the_harness_updates
from harness import HarnessError, Refusal
from harness.cli import jobs
from harness.config.parse import parse
from harness.config.schema import Config
from harness.engines.shards import gather_whole
from harness.errors import first_line
from harness.jobs.plan import estimate
from harness.training.trainer import CommandTrainer, components_of
from tests.running import on_ranks

ROUNDS, ENDLESS = 40, 10**6
MESHES = {"tp_size=2": "llama", "cp_size=2": "llama", "ep_size=2": "mixture"}


def published(kind: str, **sizes: Any) -> dict[str, Any]:
    return {"_target_": "benchmarks.parallel_rivals.published", "kind": kind, **sizes}


def settings_of(model: dict[str, Any], length: int, batch_size: int, **more: Any) -> dict[str, Any]:
    tokens = {"length": 64, "seq_len": length, "vocab_size": model.get("vocab_size", VOCABULARY)}
    return {
        "model": model,
        "task": {"_target_": "harness.tasks.causal_lm.CausalLM"},
        "optimizer": {"_target_": "torch.optim.AdamW"},
        "data": {"train": {"_target_": "harness.data.builtin.RandomTokens", **tokens}},
        "trainer": {"batch_size": batch_size, "check_first_step": False},
        "loader": {"workers": 0},
        "precision": {"name": "fp32", "emulate": False},
    } | more


def peaks(settings: dict[str, Any]) -> tuple[int, int, int]:
    """The peak of all tensors in a job's third step; the part of it that the step allocates; and LoRA's base."""
    job = CommandTrainer(**settings)
    batches = job.batches()
    for batch in itertools.islice(batches, 2):
        job.step(batch)
    gc.collect()
    storages = [tensor.untyped_storage() for tensor in gc.get_objects() if type(tensor) in (Tensor, nn.Parameter)]
    # The CPU ranks' shared-memory buffers do not come from torch's allocator, and cannot be resized.
    resting = sum(
        {it.data_ptr(): it.nbytes() for it in storages if it.device.type == "cpu" and it.resizable()}.values()
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        job.step(next(batches))
    base = sum(shard.nbytes for shard in components_of(job).engine.shards if shard.param.is_base)
    return resting + allocator_peak(profile), allocator_peak(profile), base


def measured_and_planned(settings: dict[str, Any]) -> tuple[int, int, str]:
    """The last two results of `peaks` on the rank that has the most, and the plan's peak beside the first."""
    total, in_step, base = map(max, zip(*on_ranks(2, peaks, settings, timeout_s=600), strict=True))
    planned = on_ranks(1, estimate, parse(Config, settings | {"plan": {"world_size": 2}}))[0].peak
    return in_step, base, f"{planned / 2**20:.0f} / {total / 2**20:.0f} ({planned / total - 1:+.0%})"


def memory() -> None:
    length, rows = 2048, []
    gpt = {"_target_": "harness.models.gpt.GPT", "vocab_size": VOCABULARY, "seq_len": length}
    models = {
        "Built-in GPT": gpt | {"layers": 6, "width": 128, "heads": 4},
        "Llama": published("llama", hidden_size=128, intermediate_size=384),
        "Qwen3-MoE": published("mixture", hidden_size=128),
    }
    for name, model in models.items():
        whole = 0
        for option in (None, "tp_size", "cp_size", *["ep_size"] * ("MoE" in name)):
            batch_size = 1 if option in ("tp_size", "cp_size") else 2  # one sample in each micro-batch
            in_step, _, planned = measured_and_planned(
                settings_of(model, length, batch_size, engine={option: 2} if option else {})
            )
            whole = whole or in_step
            rows.append(
                [
                    name,
                    f"`{option}=2`" if option else "None",
                    f"{in_step / 2**20:.0f}",
                    f"{in_step / whole:.2f}",
                    planned,
                ]
            )
    print(table(["Model", "Parallelism", "A step's peak, MiB", "Against none", "Planned / measured, MiB"], rows))

    rows, model = [], published("llama", hidden_size=1024, intermediate_size=2816, vocab_size=256)
    whole = 0
    for quantize in (None, "nf4"):
        more = {"lora": {"rank": 8, "quantize": quantize}, "precision": {"name": "bf16", "emulate": False}}
        _, base, planned = measured_and_planned(settings_of(model, 128, 2, init={"mode": "meta"}, **more))
        whole = whole or base
        rows.append([quantize or "bf16", f"{base / 2**20:.1f}", f"{base / whole:.3f}", planned])
    print(table(["LoRA's base", "On a rank, MiB", "Against bf16", "Planned / measured, MiB"], rows))


def speed() -> None:
    rows = []
    for option, kind in MESHES.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = [f"+model={{_target_:benchmarks.parallel_rivals.published,kind:{kind}}}", "task=causal_lm"]
            flags += ["data=random_tokens", f"data.seq_len={LENGTH}", f"data.vocab_size={VOCABULARY}"]
            flags += [f"engine.{option}", f"trainer.batch_size={BATCH * (2 if 'ep' in option else 1)}"]
            flags += [f"{key}={ENDLESS}" for key in ("trainer.max_steps", "trainer.val_every", "checkpoint.every")]
            flags += ["launch.nproc=2", "launch.device=cpu", "launch.threads=1", "loader.workers=0"]
            flags += ["trainer.log_every=1", f"hydra.run.dir={folder}/run"]
            ours = Job(lambda flags=flags: [start_command(["train", *flags])], 2, after_the_harness_updates)
            theirs = Job(partial(start_ranks, 2, partial(parallel_rivals.train, option[:2], kind)), 2)
            try:
                times = [(ours.seconds_a_step(), theirs.seconds_a_step()) for _ in range(ROUNDS)]
            finally:
                ours.close()
                theirs.close()
        milliseconds = sorted(own for own, _ in times)[ROUNDS // 2] * 1000
        rows.append([f"`{option}`", f"{milliseconds:.0f}", median_with_interval([own / other for own, other in times])])
    print(table(["Parallelism", "ms", "Against the hand-written loop"], rows))


def judge(architecture: zoo.Architecture, option: str) -> str:
    """Collective. Compare one step's gradients with plain PyTorch's, with the check against an unsharded copy off."""
    tokens = architecture.inputs(0)
    samples = list(zip(tokens, tokens.roll(-1, 1), strict=True))
    try:
        torch.manual_seed(0)
        plain = architecture.build().eval()
        start = copy.deepcopy(plain)
        inputs, targets = default_collate(samples)
        nn.functional.cross_entropy(plain(input_ids=inputs).logits.flatten(0, 1), targets.flatten()).backward()
        gradients = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
        floor = 0.01 * float(nn.utils.get_total_norm(gradients.values(), error_if_nonfinite=True))
    except Exception as error:
        return f"not built: {first_line(error)}"
    task = {"_target_": "harness.tasks.causal_lm.CausalLM", "aux_loss": False}
    limits = {"batch_size": len(samples), "check_first_step": False}
    try:
        job = CommandTrainer(
            partial(copy.deepcopy, start), task, partial(torch.optim.SGD, lr=1024), engine={option: 2}, trainer=limits
        )
        job.model.train(False)
        job.step(next(job.batches(samples)))
    except Refusal as refusal:
        return f"refused: {refusal.cause}"
    before, after = dict(start.named_parameters()), {}
    for shard in components_of(job).engine.shards:
        after[shard.name] = gather_whole(shard, shard.values, components_of(job).engine.world)
    for name, gradient in gradients.items():
        if not (gap := ((before[name] - after[name]) / 1024 - gradient).norm()) <= 2e-4 * (gradient.norm() + floor):
            return f"WRONG: the gradient of {name} is off by {gap:.3g} in {gradient.norm():.3g}"
    return "right"


def _judge_quietly(chosen: list[zoo.Architecture], option: str) -> list[str]:
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        return [judge(architecture, option) for architecture in chosen]


def verdicts(chosen: list[zoo.Architecture], option: str) -> list[str]:
    """Several architectures share a launch. If that fails, each half is launched by itself."""
    try:
        return on_ranks(2, _judge_quietly, chosen, option, timeout_s=20)[0]
    except HarnessError as error:
        if len(chosen) == 1:
            return [f"FAILED: {' '.join(str(error).split())[:400]}"]
        return verdicts(chosen[: len(chosen) // 2], option) + verdicts(chosen[len(chosen) // 2 :], option)


def architectures() -> None:
    transformers.logging.set_verbosity_error()
    decoders = {
        f"transformers/{kind}" for kind in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    }
    chosen, rows = [architecture for architecture in zoo.architectures() if architecture.name in decoders], []
    for option in ("tp_size", "cp_size", "ep_size"):
        found = defaultdict(list)
        for start in range(0, len(chosen), 16):
            for architecture, verdict in zip(
                chosen[start:], verdicts(chosen[start : start + 16], option), strict=False
            ):
                found[verdict.partition(":")[0]].append(architecture.name)
                print(option, architecture.name, verdict, file=sys.stderr, flush=True)
        rows.append(
            [f"`{option}=2`", *(len(found[kind]) for kind in ("right", "refused", "WRONG", "FAILED", "not built"))]
        )
    print(table(["Parallelism", "Right", "Refused", "Wrong", "Failed", "Not built"], rows))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jobs.preload()
    for part in sys.argv[1:] or ("memory", "speed", "architectures"):
        {"memory": memory, "speed": speed, "architectures": architectures}[part]()

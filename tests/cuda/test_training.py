"""Every engine and option on CUDA, against plain PyTorch on the CPU. One start of the ranks runs all the cases."""

import itertools
import os
import pickle
import tempfile
import traceback
from collections import defaultdict
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from harness.models import hf
from harness.models.generative import GAN
from harness.models.gpt import GPT
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import default_collate

from harness import Trainer
from harness.compat import flight_recorder
from harness.data.squad import squad
from harness.data.tagged_text import tagged_text
from harness.distributed.world import current_world
from harness.tasks.question_answering import QuestionAnswering
from harness.tasks.token_classification import TokenClassification
from harness.training.trainer import CommandTrainer, components_of
from tests import habits, reference, toys
from tests.cuda import simulator
from tests.cuda.gpus import Gpus, one_or_two
from tests.engines import test_habits, test_low_precision, test_native
from tests.engines.test_equivalence import Routed, check, expect, run
from tests.engines.test_precision import Overflowing, survive_a_nan
from tests.language import jobs as language_jobs
from tests.language import test_generation, test_pretraining
from tests.optim import recipes
from tests.optim.test_importing import fairscale_script, fairscales_run_goes_on
from tests.optim.test_recipes import ADAFACTOR, GROUPED, MUON, SCHEDULE_FREE, STEPS, grouped_adamw, muon_with_adamw
from tests.parallel import cases as parallel
from tests.pretrained import test_lora, tiny
from tests.running import ENGINES, NATIVE, ON_DEMAND, SHARDED, assert_close
from tests.tasks import test_metrics
from tests.tasks import test_training as test_tasks

pytestmark = pytest.mark.cuda
FP16 = {"name": "fp16", "init_scale": 1024}
PRECISIONS = {"fp32": ("fp32", 1e-4), "bf16": ("bf16", 3e-2), "fp16": (FP16, 4e-3)}
FROZEN = ("embed", "blocks.0", "temperature", "unused")


def matches_plain_pytorch(engine, precision="fp32", optimizer=reference.sgd, model=toys.Lm, frozen=(), **trainer):
    settings, tolerance = PRECISIONS[precision]
    expected = expect(optimizer, model, frozen=frozen)
    check(run(engine, optimizer, model, precision=settings, freeze=list(frozen), **trainer), expected, tolerance)


def meta_init_equals_eager(engine):
    meta, eager = (Trainer(toys.Cnn, engine=engine, init={"mode": mode}).state_dict() for mode in ("meta", "eager"))
    assert_close(meta, eager, 0)


class Sampler:
    """Runs the model just before the moving average is swapped out, as generated samples do."""

    def on_step_end(self, trainer, stats):
        self.logits = trainer.predict(toys.Tokens(2).inputs)


def the_moving_average_is_a_plain_one(engine):
    model = reference.fresh(toys.Lm)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    average.update_parameters(model)
    settings = {"init": {"weights": reference.start_weights(model)}, "callbacks": [sampler := Sampler()]}
    limits = {"batch_size": 5, "shuffle": False, "max_steps": 2, "ema_decay": 0.5}
    Trainer(toys.Lm, "causal_lm", reference.sgd, engine=engine, precision="fp32", trainer=limits, **settings).fit(
        toys.Tokens()
    )
    batches = reference.in_order(toys.Tokens(), 5)
    reference.train(model, batches, 2, reference.sgd, after_step=lambda: average.update_parameters(model))
    torch.testing.assert_close(sampler.logits.cpu(), average(toys.Tokens(2).inputs).detach(), rtol=0, atol=1e-4)


def an_overflow_is_skipped(engine):
    job = Trainer(
        Overflowing, "causal_lm", engine=engine, precision=FP16 | {"init_scale": 256}, trainer={"batch_size": 6}
    )
    stats = [job.step(batch) for batch in itertools.islice(job.batches(toys.Tokens()), 3)]
    overflows = job.world_size > 1
    assert [(step.skipped, step.loss_scale) for step in stats] == [
        (False, 256),
        (overflows, 256),
        (False, 256 >> overflows),
    ]


def a_skipped_step_moves_nothing_while_the_host_runs_ahead():
    """The first scales overflow. A run that starts at the last makes the same updates from the same batch."""

    def ends(scale, steps):
        settings = {"scheduler": {"warmup_steps": 5}, "trainer": {"batch_size": 6, "ema_decay": 0.5}}
        job = Trainer(toys.Lm, "causal_lm", precision=FP16 | {"init_scale": scale}, **settings)
        batch, stats = next(job.batches(toys.Tokens())), []
        while len(stats) < steps or stats[-2].skipped:
            stats.append(job.step(batch))
        return stats, job.state_dict(), job.validate(toys.Tokens())

    stats, *with_skips = ends(2.0**24, 2)
    assert stats[0].skipped and [step.skipped for step in stats[-2:]] == [False, False]
    torch.testing.assert_close(with_skips, list(ends(stats[-1].loss_scale, 2)[1:]), rtol=0, atol=0)


def resume_is_exact(engine, folder):
    """With dropout, BatchNorm, augmentation, loader workers, a schedule and asynchronous saves."""

    def fit(name, **more):
        limits = {"batch_size": 7, "max_steps": 4, "val_every": 2, "deterministic": True, "channels_last": True}
        settings = {"scheduler": "cosine", "loader": {"workers": 1}, "checkpoint": {"every": 1, "keep": 9}}
        model, place = partial(toys.Cnn, dropout=0.3), f"../{folder}-{name}"
        job = Trainer(model, engine=engine, trainer=limits, folder=place, **settings, **more)
        metrics = job.fit(toys.Images(noise=0.1), toys.Images(5, seed=1))["metrics"]
        job.close()
        return job.state_dict(), metrics

    whole, resumed = fit("whole"), fit("resumed", resume=f"../{folder}-whole/checkpoints/step-00000001")
    torch.use_deterministic_algorithms(False)
    assert_close(resumed[0], whole[0], 0)
    assert resumed[1] == whole[1]


def a_load_forgets_the_step_that_is_still_unread():
    job = Trainer(toys.Lm, "causal_lm", scheduler={"warmup_steps": 10}, trainer={"batch_size": 4})
    batches = job.batches(toys.Tokens())
    job.step(next(batches))
    path = job.save("../unread")
    second = job.step(next(batches))
    job.load(path)
    assert components_of(job).loop.updater.runs_ahead and job.step(next(batches)).lr == second.lr


def an_asynchronous_save_keeps_nothing_pinned():
    before = simulator.counter("pinned_bytes")
    job = Trainer(lambda: torch.nn.Linear(512, 512), trainer={"batch_size": 2, "max_steps": 1}, folder="../pinned")
    job.fit([(torch.ones(512), 0)] * 2)
    assert simulator.counter("pinned_bytes") - before < 2**17


def callbacks_that_make_no_requests_add_no_wait():
    def waits(**settings):
        job = Trainer(toys.Cnn, **{"trainer": {"batch_size": 4, "log_every": 100}} | settings)
        batches = job.batches(toys.Images())
        job.step(next(batches))
        before = simulator.counter("waits")
        for batch in itertools.islice(batches, 3):
            job.step(batch)
        return simulator.counter("waits") - before

    quiet = [{"_target_": f"harness.callbacks.{name}"} for name in ("norms.Norms", "mean_loss.MeanLoss")]
    assert waits(callbacks=quiet) == waits(checkpoint={"every_minutes": 9}) == waits() <= 3
    averaged = {"batch_size": 4, "log_every": 100, "ema_decay": 0.5}
    # fairscale also waits for its limit on gathers in flight, at most once for each of a step's four gathers.
    for engine, most in (("fsdp2", 3), ({"name": "fairscale", "scaler": "fairscale"}, 3 + 3 * 4)):
        in_fp16 = waits(engine=engine, precision=FP16 | {"init_scale": 8}, trainer=averaged)
        assert in_fp16 == waits(engine=engine, precision="bf16") <= most, (engine, in_fp16)


def nccl_is_warmed_up_before_the_first_step():
    recipes.trainer("fsdp2", MUON)
    calls = {entry["profiling_name"] for entry in pickle.loads(flight_recorder.trace())["entries"]}
    assert torch.distributed.get_world_size() == 1 or "nccl:all_to_all" in calls, calls
    assert "TORCH_NCCL_ENABLE_TIMING" not in os.environ


DEEP_GPT = partial(GPT, 11, 6, 4, 8, 2)


def waits_in(step, warm_up_steps=2):
    """How often the host waits for the GPU in a step, once all has warmed up."""
    for _ in range(warm_up_steps):
        step()
    before = simulator.counter("waits")
    step()
    return simulator.counter("waits") - before


def waits_of(engine, task="causal_lm", **settings):
    limits = {"log_every": 100, "check_first_step": False}
    job, batch = (
        CommandTrainer(DEEP_GPT, task, engine=engine, trainer=limits, **settings),
        default_collate(list(toys.Tokens(2))),
    )
    batch = [tensor.pin_memory() for tensor in batch]
    return waits_in(lambda: job.step(batch), 11 if engine["name"] == "ddp" else 2)  # DDP times its first ten steps


def waits_of_a_plain_loop(wrap):
    model, tokens = wrap(DEEP_GPT().cuda()), toys.Tokens(2).inputs.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return waits_in(lambda: (model(tokens).sum().backward(), optimizer.step(), optimizer.zero_grad()))


def the_host_waits_no_more_than_the_library_needs():
    """The harness adds one wait a step, for the sums of the step before."""

    def offloaded_fsdp2(model):
        for module in (*model.blocks, model):
            fully_shard(module, offload_policy=CPUOffloadPolicy())
        return model

    def fsdp1(model):
        return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([type(model.blocks[0])]))

    needs = {"fsdp1": waits_of_a_plain_loop(fsdp1), "offload": waits_of_a_plain_loop(offloaded_fsdp2)}
    found = {name: waits_of(ENGINES[name]) for name in ("fsdp2", "fsdp2-native", "ddp-native", "fsdp1", "fairscale")}
    found |= {
        f"{name} offloaded": waits_of(ENGINES[name] | {"cpu_offload": True}) for name in ("fsdp2", "fsdp2-native")
    }
    assert max(found["fsdp2"], found["fsdp2-native"], found["ddp-native"]) <= 1, found
    assert max(found["fsdp1"], found["fairscale"]) <= max(needs["fsdp1"], 2 * 4), (found, needs)
    assert max(found["fsdp2 offloaded"], found["fsdp2-native offloaded"]) <= needs["offload"] + 1, (found, needs)


def an_offloaded_teacher_costs_no_wait():
    engine = ENGINES["fairscale"] | {"cpu_offload": True, "sharding": "grad_op"}
    task = SimpleNamespace(teacher=DEEP_GPT().eval().requires_grad_(False))
    task.loss = lambda model, batch: (model(batch[0]) - task.teacher(batch[0])).square().mean()
    assert waits_of(engine, task) <= waits_of(engine)


def fairscale_prefetches():
    job, started = Trainer(DEEP_GPT, "causal_lm", engine="fairscale", trainer={"check_first_step": False}), []
    units = components_of(job).engine.root.module.units
    job.model.blocks[1].mlp.register_forward_pre_hook(
        lambda *_: started.append([unit.has_full_params for unit in units])
    )
    for batch in itertools.islice(job.batches(toys.Tokens(128)), 2):
        job.step(batch)
    assert started[1] == [False, True, True, False]


def standard_models_run_natively(engine, precision="fp32", **trainer):
    settings, tolerance = PRECISIONS[precision]
    expected = expect(reference.sgd, test_native.SMALL_GPT)
    check(test_native.run(engine, precision=settings, trainer=trainer), expected, tolerance)


def native_cases():
    natively, accumulated = standard_models_run_natively, {"micro_batch_size": 2}
    for name in ("fsdp2", "ddp"):
        yield from (
            (f"static-{name}-{precision}", partial(natively, name, precision, **accumulated))
            for precision in PRECISIONS
        )
    yield "static-offloaded", partial(natively, {"cpu_offload": True}, "fp16", **accumulated)
    yield "static-compiled", partial(natively, {"compile": True, "activation_checkpointing": True}, "bf16")
    yield "static-batchnorm", test_native.batchnorm_stays_in_fp32


def the_hardest_habits_work(engine):
    """Here gathers are prefetched, and reductions overlap with backward. test_habits.py has all the habits."""
    for kind in (habits.ReturnsAView, habits.Clamps, habits.DropsLayers, habits.Adversarial):
        test_habits.matches_plain_pytorch(kind, engine, tolerance=1e-4, validations=1)


def a_large_model_reduces_in_each_micro_batch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.engines.on_demand.fsdp2._SMALL_MODEL", 0)
        matches_plain_pytorch(ENGINES["fsdp2"], "fp16", micro_batch_size=1)


def an_optimizer_matches_across_a_resume(optimizer, engines):
    recipes.assert_matches(recipes.resumed(engines, optimizer, 4), recipes.plain(optimizer, 4), 1e-4)


def muon_matches(engine, precision="fp32", tolerance=1e-4):
    recipes.assert_matches(recipes.run(engine, MUON, STEPS, precision=precision), muon_with_adamw(), tolerance)


def groups_and_one_cycle_match_while_the_host_runs_ahead():
    recipes.assert_matches(recipes.run("fsdp2", reference.adamw, STEPS, **GROUPED), grouped_adamw(), 1e-4)


def fairscales_gathered_state_goes_on():
    if torch.distributed.get_world_size() > 1:  # fairscale's own code fails on one rank
        fairscale_script(f"cuda:{torch.cuda.current_device()}")
        fairscales_run_goes_on("weights-True", "gathered.pt")


def in_shared_folder(name, case):
    os.makedirs(f"../{name}", exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(f"../{name}")
        case()


def optimizer_cases():
    offloaded = ENGINES["fsdp1-flat"] | {"cpu_offload": True}
    yield "grouped", groups_and_one_cycle_match_while_the_host_runs_ahead
    yield from (
        (f"muon-{name}", partial(muon_matches, name)) for name in ("fairscale-flat", "fsdp2", "ddp", "fsdp2-native")
    )
    yield "gathered", fairscales_gathered_state_goes_on
    yield "muon-offloaded", partial(muon_matches, offloaded)
    yield "muon-fp16", partial(muon_matches, "fsdp1", FP16, 4e-3)
    for name, optimizer in {"adafactor": ADAFACTOR, "schedule-free": SCHEDULE_FREE, "own": recipes.Own}.items():
        yield name, partial(an_optimizer_matches_across_a_resume, optimizer, ["fairscale", offloaded, "fsdp2"])


def task_cases():
    """Yield the cases that compare the tasks with plain loops on the CPU."""
    engines = ["fairscale-flat", ENGINES["fsdp1-flat"] | {"cpu_offload": True}, "fsdp2", "ddp"]
    yield "parts", partial(test_tasks.parts_and_parameters, engines[2:], 1e-4)
    yield "contrastive", partial(test_tasks.contrastive_equals_one_process, engines[::2], 1e-4)
    yield "distillation", partial(test_tasks.distillation_from_a_file_in_bf16, [*engines[1:], "fsdp1"], 1e-4)
    yield "ema-teacher", partial(test_tasks.the_moving_average_teaches, engines, 1e-4)
    yield "sync-batchnorm", partial(test_tasks.synced_batchnorm_equals_one_process, engines[2:], 2e-4)
    yield "late-parts", partial(test_tasks.a_part_that_first_shows_in_a_later_step, "fsdp2-native")
    yield "native-teachers", partial(test_tasks.the_moving_average_teaches, list(NATIVE), 1e-4)
    yield "torchmetrics", partial(test_metrics.metric_objects_are_exact, ["fsdp2"])
    yield "segmentation", test_metrics.segmentation
    yield "gan", a_gan_trains_and_validates_under_offload


def lora_cases():
    offloaded = ENGINES["fsdp1-flat"] | {"cpu_offload": True, "activation_checkpointing": True}
    for name, engine in {
        "fairscale": "fairscale-flat",
        "fsdp2": "fsdp2",
        "ddp": "ddp",
        "offloaded": offloaded,
        "native": "fsdp2-native",
    }.items():
        yield f"lora-{name}", partial(lora_matches_peft, engine)


def lora_matches_peft(engine):
    if torch.distributed.get_rank() == 0:
        tiny.write(tiny.conversations()), tiny.language_model(tie_word_embeddings=True)
    torch.distributed.barrier()
    test_lora.matches_peft(engine, 1e-4, precision="fp32")
    test_lora.matches_peft(engine, 1e-2, precision=FP16)


def generation_matches_transformers():
    if torch.distributed.get_rank() == 0:
        test_generation.talkative_model()
    torch.distributed.barrier()
    test_generation.greedy_texts_are_transformers([ENGINES["fsdp2-native"]])


def a_budget_of_tokens_adds_one_wait_that_never_drains_the_queue():
    limits = {"log_every": 100, "check_first_step": False, "max_tokens": 10**6}
    job = CommandTrainer(DEEP_GPT, "causal_lm", trainer=limits, scheduler={"name": "cosine", "warmup_tokens": 480})
    batch = [tensor.pin_memory() for tensor in default_collate(list(toys.Tokens(2)))]
    assert waits_in(lambda: job.step(batch)) <= 2 and components_of(job).loop.updater.runs_ahead
    assert job.step(batch).lr == pytest.approx(1e-3 * job.tokens / 480) and job.tokens == 4 * 12 * job.world_size


def the_fine_tuning_jobs_validate_as_on_the_cpu():
    if torch.distributed.get_rank() == 0:
        language_jobs.bert(), tiny.write(language_jobs.tagged(5), "tags.jsonl"), tiny.write(language_jobs.questions(5))
    torch.distributed.barrier()
    tags, questions = (
        tagged_text("tags.jsonl", "val", "base", val_fraction=1),
        squad("chats.jsonl", "val", "base", None, 32, 10, 1),
    )
    for task, data, model in (
        (TokenClassification(), tags, partial(hf.token_classifier, "base", len(tags.classes))),
        (QuestionAnswering(), questions, partial(hf.question_answering, "base")),
    ):
        job, batch = Trainer(model, task, precision="fp32", trainer={"batch_size": 4}), data.collate(list(data))
        job.step(next(job.batches(data)))
        (twin := model().eval()).load_state_dict(job.state_dict())
        metrics, sums = job.validate(data), task.evaluate(twin, batch)
        expected = task.summarize(
            {key: torch.as_tensor(sums[key]) for key in sums if "/" not in key}, task.count(batch)
        )
        assert metrics["val/f1"] == pytest.approx(float(expected["f1"]))
        assert metrics["val/loss"] == pytest.approx(sums["loss"].item() / task.count(batch), abs=1e-4)


def a_gan_trains_and_validates_under_offload():
    images = [(torch.randn(1, 8, 8, generator=torch.Generator().manual_seed(seed)), 0) for seed in range(8)]
    for engine, precision in (({"cpu_offload": True}, "fp32"), ("fairscale", FP16)):
        job = Trainer(partial(GAN, 1, 8, 4), "gan", engine=engine, precision=precision, trainer={"batch_size": 4})
        before = job.state_dict()
        metrics = job.fit(images, images)["metrics"]
        changed = {
            name.partition(".")[0] for name, values in job.state_dict().items() if not values.equal(before[name])
        }
        assert changed == {"generator", "discriminator"} and metrics["val/frechet_distance"] > 0


def language_cases():
    engines = [ENGINES["fsdp2-native"], ENGINES["fairscale"] | {"cpu_offload": True}]
    yield "generation", generation_matches_transformers
    yield (
        "generation-gpt",
        partial(test_generation.plain_text_is_continued_from_its_first_half, engines, test_generation.lively_gpt),
    )
    yield "chunked-head", partial(test_pretraining.the_chunked_head_trains_as_whole_logits, engines[:1], 1e-4)
    yield "token-budget", a_budget_of_tokens_adds_one_wait_that_never_drains_the_queue
    yield "fine-tuning-jobs", the_fine_tuning_jobs_validate_as_on_the_cpu


def divided_matches_plain_pytorch(model, engine):
    parallel.assert_trains_as_one_process(parallel.MODELS[model], engine, tolerance=1e-4, precision="fp32")


def peers_draw_their_own_masks_and_agree_on_the_loss():
    job = parallel.trainer(partial(parallel.MODELS["gpt"], dropout=0.5), {"tp_size": 2}, precision=FP16)
    masks, shared = [], torch.cuda.get_rng_state()
    job.model.blocks[0].dropout.register_forward_hook(lambda _, __, output: masks.append((output == 0).cpu()))
    assert not any(step.skipped for step in parallel.train_to(job, 2, parallel.Texts(length=12)))
    first, second = current_world().gather(masks[-1])
    assert not torch.equal(first, second) and torch.equal(shared, torch.cuda.get_rng_state())


def low_precision_follows_bf16(**settings):
    def losses(**more):
        job = parallel.trainer(test_low_precision.LLAMA, {}, **{"precision": "bf16"} | more)
        return [step.loss for step in parallel.train_to(job, 2)]

    lora = {"lora": settings["lora"] | {"quantize": None}} if "lora" in settings else {}
    actual, expected = losses(**settings), losses(**lora)
    assert actual != expected and actual == pytest.approx(expected, rel=0.05)


def offloaded_activations_leave_the_gpu():
    def saved_bytes(offloads):
        job, held = parallel.trainer(partial(GPT, 37, 64, 4, 32, 4), {"offload_activations": offloads}), []
        job.model.norm.register_forward_pre_hook(lambda *_: held.append(torch.cuda.memory_allocated()))
        job.model.tokens.register_forward_pre_hook(lambda *_: held.append(torch.cuda.memory_allocated()))
        norms = [step.grad_norm for step in parallel.train_to(job, 2, parallel.Texts(length=64))]
        return held[-1] - held[-2], norms

    (kept, norms), (offloaded, same_norms) = saved_bytes(False), saved_bytes(True)
    assert offloaded < 0.3 * kept and same_norms == pytest.approx(norms, rel=1e-3), (kept, offloaded)


def on_two_gpus(case):
    if torch.distributed.get_world_size() == 2:
        case()


def parallel_cases():
    recomputed = {"activation_checkpointing": True, "offload_activations": True}
    divided = {
        "tp": ("qwen3", {"tp_size": 2}),
        "tp-offloaded": ("gpt", {"tp_size": 2, "cpu_offload": True} | recomputed),
        "cp": ("llama", {"cp_size": 2} | recomputed),
        "cp-fairscale": ("gpt", {"cp_size": 2, "name": "fairscale"} | recomputed),
        "ep": ("qwen3_moe", {"ep_size": 2} | recomputed),
    }
    for name, arguments in divided.items():
        yield f"divided-{name}", partial(on_two_gpus, partial(divided_matches_plain_pytorch, *arguments))
    yield "divided-dropout", partial(on_two_gpus, peers_draw_their_own_masks_and_agree_on_the_loss)
    yield "offloaded-activations", offloaded_activations_leave_the_gpu
    yield "float8", partial(low_precision_follows_bf16, precision="float8")
    yield "nf4", partial(low_precision_follows_bf16, lora=test_low_precision.QLORA)


def cases():
    yield "warm-up", partial(in_shared_folder, "warm-up", nccl_is_warmed_up_before_the_first_step)  # must come first
    yield from native_cases()
    yield from parallel_cases()
    yield "library-waits", the_host_waits_no_more_than_the_library_needs
    yield "teacher-waits", an_offloaded_teacher_costs_no_wait
    yield "fairscale-prefetch", fairscale_prefetches
    yield from (
        (f"habits-{name}", partial(the_hardest_habits_work, ENGINES[name])) for name in ("fsdp2", "fairscale-flat")
    )
    yield "fsdp2-large", a_large_model_reduces_in_each_micro_batch
    yield from (
        (name, partial(in_shared_folder, name, case))
        for name, case in (*optimizer_cases(), *task_cases(), *lora_cases(), *language_cases())
    )
    yield "load", a_load_forgets_the_step_that_is_still_unread
    yield "skips", a_skipped_step_moves_nothing_while_the_host_runs_ahead
    yield "pinned", an_asynchronous_save_keeps_nothing_pinned
    yield "waits", callbacks_that_make_no_requests_add_no_wait
    yield "fsdp2-compile", partial(matches_plain_pytorch, ENGINES["fsdp2"] | {"compile": True})
    for name, engine in ENGINES.items():
        plain, offloaded = partial(matches_plain_pytorch, engine), engine | {"cpu_offload": True}
        yield f"{name}-adamw", partial(plain, optimizer=reference.adamw)
        yield from (
            (f"{name}-{precision}-accumulated", partial(plain, precision, micro_batch_size=2))
            for precision in PRECISIONS
        )
        yield f"{name}-frozen", partial(plain, frozen=FROZEN, micro_batch_size=2)
        yield f"{name}-routed", partial(plain, model=Routed)
        yield f"{name}-recomputed", partial(matches_plain_pytorch, engine | {"activation_checkpointing": True}, "bf16")
        yield f"{name}-meta", partial(meta_init_equals_eager, engine)
        yield f"{name}-nan", partial(survive_a_nan, engine)
        yield f"{name}-overflow", partial(an_overflow_is_skipped, engine)
        yield f"{name}-ema", partial(the_moving_average_is_a_plain_one, offloaded if name in SHARDED else engine)
        yield f"{name}-resume", partial(resume_is_exact, engine, name)
        if name in SHARDED:
            yield f"{name}-grad_op", partial(matches_plain_pytorch, engine | {"sharding": "grad_op"})
            for precision in ("fp32", "fp16"):
                yield (
                    f"{name}-{precision}-offloaded",
                    partial(matches_plain_pytorch, offloaded, precision, micro_batch_size=2),
                )
        for where, base in (("", engine), ("-offloaded", offloaded)) if name.startswith("fairscale") else ():
            yield f"{name}-own-scaler{where}", partial(matches_plain_pytorch, base | {"scaler": "fairscale"}, "fp16")
            yield f"{name}-own-scaler{where}-overflow", partial(an_overflow_is_skipped, base | {"scaler": "fairscale"})


def enter_own_folder():
    """Give this rank a folder for its copy of the reference's weights. The ranks' common folders lie one level up."""
    os.chdir(tempfile.mkdtemp(dir="."))


# Those that `make test` runs, on two GPUs: every engine, precision and feature, but not their combinations.
USUAL = [
    *("warm-up", "library-waits", "teacher-waits", "fairscale-prefetch", "fsdp2-large", "late-parts"),
    *("static-fsdp2-bf16", "static-ddp-fp16", "static-offloaded", "static-compiled", "fsdp2-native-routed"),
    *("muon-fsdp2-native", "habits-fsdp2", "habits-fairscale-flat"),
    *("divided-cp", "offloaded-activations", "generation-gpt", "token-budget"),
    "grouped",
    "contrastive",
    "ema-teacher",
    "sync-batchnorm",
    "lora-fairscale",
    "load",
    "pinned",
    "waits",
    "skips",
    "fairscale-flat-fp16-accumulated",
    "fairscale-bf16-accumulated",
    "fairscale-own-scaler-overflow",
    "fairscale-flat-resume",
    "fsdp1-flat-fp32-offloaded",
    "fsdp1-recomputed",
    "fsdp1-ema",
    "fsdp2-frozen",
    "fsdp2-overflow",
    "fsdp2-grad_op",
    "ddp-nan",
]


def group_of(name):
    if name in dict(parallel_cases()):
        return "parallel"
    if name.startswith(("static-", *NATIVE)):
        return "native"
    return "on_demand" if name.startswith(tuple(ON_DEMAND)) else "features"


# Each group runs in one start of the ranks.
GROUPS = {
    group: [name for name, _ in cases() if group_of(name) == group]
    for group in ("native", "features", "on_demand", "parallel")
}


def run_cases(*names):
    """Run cases on this rank. A case that fails an assertion does so on all ranks, so later cases can still run."""
    outcomes = {}
    enter_own_folder()
    for name, case in cases():
        if name not in names:
            continue
        races = simulator.counter("races")
        try:
            case()
            torch.cuda.synchronize()
            assert simulator.counter("races") == races, "it has a race"
            outcomes[name] = None
        except Exception as error:
            if torch.distributed.get_world_size() > 1 and not isinstance(error, AssertionError):
                raise
            outcomes[name] = traceback.format_exc()
    job = Trainer(toys.Lm, "causal_lm", trainer={"batch_size": 4})
    return outcomes, job.step(next(job.batches(toys.Tokens())))


def run_hybrid_cases():
    """On four GPUs, in two groups."""
    enter_own_folder()
    hybrid = {"sharding": "hybrid", "shard_size": 2}
    standard_models_run_natively(hybrid, "bf16", micro_batch_size=1)
    matches_plain_pytorch(ENGINES["fsdp1-flat"] | hybrid)
    matches_plain_pytorch(ENGINES["fsdp2"] | hybrid | {"cpu_offload": True})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.engines.on_demand.fsdp2._SMALL_MODEL", 0)
        matches_plain_pytorch(ENGINES["fsdp2"] | hybrid, micro_batch_size=1)
    torch.cuda.synchronize()
    return torch.distributed.get_world_size()


def test_hybrid_sharding_has_no_race():
    assert Gpus(4).on_ranks(run_hybrid_cases) == [4] * 4


def run_mesh_cases():
    enter_own_folder()
    tp, cp, ep = ({size: 2} for size in ("tp_size", "cp_size", "ep_size"))
    for model, meshes in {
        "llama": [tp, cp, tp | cp],
        "qwen3": [tp, cp, tp | cp],
        "qwen3_moe": [tp, cp, ep, tp | cp, tp | ep, cp | ep],
    }.items():
        for mesh in meshes:
            divided_matches_plain_pytorch(model, mesh)
    torch.cuda.synchronize()
    return torch.distributed.get_world_size()


@pytest.mark.exhaustive
def test_meshes_of_four_gpus_have_no_race():
    assert Gpus(4).on_ranks(run_mesh_cases) == [4] * 4


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def on(count, group):
        folder = tmp_path_factory.mktemp("cuda")
        gpus = Gpus(count, folder)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            try:
                return gpus.on_ranks(run_cases, *GROUPS.get(group, USUAL), allow_faults=True), gpus.faults
            except AssertionError as error:  # every case then fails with it, and none starts the ranks again
                return [(defaultdict(partial(str, error)), None)], [str(error)]

    return on


def check_case(ranks, faults, name):
    assert not any(failures := [outcomes[name] for outcomes, _ in ranks]), "\n".join([*filter(None, failures), *faults])


@pytest.mark.parametrize("name", USUAL)
def test_usual_case(results, name):
    check_case(*results(one_or_two(), "usual"), name)


def test_the_usual_run_finds_no_fault_and_step_statistics_leave_the_ranks(results):
    ranks, faults = results(one_or_two(), "usual")
    assert faults == [] and len({(stats.loss, stats.samples) for _, stats in ranks}) == 1 and ranks[0][1].samples == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("group", "name"), [(group, name) for group, names in GROUPS.items() for name in names])
@pytest.mark.parametrize("count", [1, 2])
def test_case(results, count, group, name):
    ranks, faults = results(count, group)
    check_case(ranks, faults, name)
    assert faults == []

"""The loops that people would use instead. Each runs on one rank, and returns the clock at the end of each step."""

import itertools
import logging
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.workloads import LORA_RANK, Workload, adamw, loss_of
from harness.engines import collectives

GPU_WORKERS = 8


def _to_float8(model: Any, emulates: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=emulates)
    convert_to_float8_training(model.blocks, config=config)


def _to_nf4(model: Any) -> None:
    """bitsandbytes' own layers, which quantise their weights when they are moved to the device."""
    import bitsandbytes

    for path, layer in list(model.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            sizes = layer.in_features, layer.out_features
            small = bitsandbytes.nn.Linear4bit(*sizes, compute_dtype=layer.weight.dtype, quant_type="nf4")
            small.load_state_dict(layer.state_dict())
            model.blocks.set_submodule(path, small)
    model.is_loaded_in_4bit = True  # by which peft chooses its layers


def hand_written(
    work: Workload,
    steps: int,
    engine: str,
    for_gpu: bool = False,
    compiles: bool = False,
    log_every: int = 1,
    our_collectives: bool = False,
) -> list[float]:
    """The same units and a fused optimizer; no guards, metrics or files.

    `for_gpu`: bf16, loader workers and channels last. If it `compiles`, that is the blocks and the loss.
    With `our_collectives`, FSDP2 and DDP get the harness's collectives for CPU ranks in place of gloo's.
    """
    on_cuda = torch.cuda.is_available() and for_gpu
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_cuda else torch.device("cpu")
    if on_cuda:
        torch.cuda.set_device(device)
    if engine != "unwrapped":
        dist.init_process_group("nccl" if on_cuda else "gloo")
    model, layout = work.model(), torch.channels_last if for_gpu else torch.preserve_format
    if work.low_precision == "float8":
        _to_float8(model, emulates=not on_cuda or torch.cuda.get_device_capability() < (8, 9))
    elif work.low_precision == "nf4":
        _to_nf4(model.bfloat16() if on_cuda else model)
    if work.lora_targets:
        import peft

        adapters = peft.LoraConfig(r=LORA_RANK, target_modules=list(work.lora_targets))
        model = peft.get_peft_model(model.bfloat16() if on_cuda else model, adapters)  # type: ignore[arg-type]
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    for block in (module for module in model.modules() if compiles and isinstance(module, work.unit)):
        block.compile()
    criterion = torch.compile(loss_of) if compiles else loss_of
    model = _wrap(model, work.unit, engine, device, torch.bfloat16 if on_cuda else None)
    if our_collectives and engine == "ddp" and dist.get_world_size() > 1:
        model.register_comm_hook(None, average_in_shared_memory)  # type: ignore[operator]
    for module in (it for it in model.modules() if our_collectives and isinstance(it, FSDPModule)):
        collectives.use_cpu_collectives(module)
        module.set_force_sum_reduction_for_comms(True)
    optimizer, data, clock = adamw([it for it in model.parameters() if it.requires_grad]), work.data(), []
    sampler = DistributedSampler(data, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
    loader = DataLoader(data, work.batch, sampler=sampler, pin_memory=on_cuda, num_workers=GPU_WORKERS * on_cuda)
    for step, (inputs, targets) in zip(range(1, steps + 1), _endless(loader), strict=False):
        with torch.autocast(device.type, torch.bfloat16, enabled=on_cuda):
            inputs = inputs.to(device, non_blocking=True, memory_format=layout if inputs.dim() == 4 else None)
            loss = criterion(model(inputs), targets.to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % log_every == 0:
            loss.item()
            clock.append(time.perf_counter())
    if dist.is_initialized():
        dist.barrier()
    return clock


def average_in_shared_memory(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    bucket.buffer().div_(dist.get_world_size())
    return collectives.sum_in_shared_memory(state, bucket)


def _endless(loader: DataLoader) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _wrap(model: nn.Module, unit: type, engine: str, device: torch.device, half: torch.dtype | None) -> nn.Module:
    if engine == "unwrapped":
        return model
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if engine == "fsdp2":
        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*(module for module in model.modules() if isinstance(module, unit)), model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(half, torch.float32))
        return model
    if engine.startswith("fsdp1"):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        policy, original = ModuleWrapPolicy([unit]), not engine.endswith("flat")
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, use_orig_params=original)
    from fairscale.nn import FullyShardedDataParallel as Fairscale

    from harness.engines.on_demand import fairscale_patches

    warnings.simplefilter("ignore")
    fairscale_patches.install()  # fairscale cannot run on CPU without it, so the rival has our faster collectives too
    shard = partial(Fairscale, flatten_parameters=engine.endswith("flat"), compute_device=device)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, unit):
                setattr(parent, name, shard(child))
    return shard(model)


def with_lightning(work: Workload, steps: int, engine: str) -> list[float]:
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    clock = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def configure_model(self) -> None:
            if engine == "fsdp2":
                self.model = _wrap(self.model, work.unit, engine, torch.device("cpu"), None)

        def training_step(self, batch: Any) -> torch.Tensor:
            self.log("loss", loss := loss_of(self.model(batch[0]), batch[1]))
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            clock.append(time.perf_counter())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = ModelParallelStrategy(2, 1) if engine == "fsdp2" else engine
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=steps, **quiet)
    trainer.fit(Module(), DataLoader(work.data(), work.batch))
    return clock


def with_accelerate(work: Workload, steps: int, engine: str) -> list[float]:
    from accelerate import Accelerator

    accelerator, model, clock = Accelerator(cpu=True), work.model(), []
    assert engine == "ddp" and accelerator.num_processes == 2
    model, optimizer, loader = accelerator.prepare(
        model, adamw(model.parameters()), DataLoader(work.data(), work.batch)
    )
    for _, (inputs, targets) in zip(range(steps), _endless(loader), strict=False):
        accelerator.backward(loss_of(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
        clock.append(time.perf_counter())
    accelerator.wait_for_everyone()
    return clock

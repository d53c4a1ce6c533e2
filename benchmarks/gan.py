"""A GAN's step on 2 ranks, against a hand-written DDP loop: python -m benchmarks.gan"""

import itertools
import statistics
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from harness.models.generative import GAN
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.ratios import median_with_interval
from benchmarks.rivals import average_in_shared_memory
from benchmarks.running import start_command, start_ranks, table
from benchmarks.turns import Job, after_the_harness_updates
from benchmarks.workloads import adamw
from harness.data.builtin import random_images

SIZES = {"As for the digits": (8, 32), "As for CIFAR-10": (32, 128)}  # the images' side, and the model's width
BATCH, ROUNDS, ENDLESS = 32, 60, 10**9  # The batch is each rank's.
UPDATES = 2  # in a step


def hand_written(side: int, width: int, our_collectives: bool) -> None:
    """Train without end. The discriminator is frozen in the generator's update, and so reduces nothing then."""
    dist.init_process_group("gloo")
    model = GAN(3, side, width)
    generator, discriminator = map(DistributedDataParallel, (model.generator, model.discriminator))
    for wrapper in (generator, discriminator) if our_collectives else ():
        wrapper.register_comm_hook(None, average_in_shared_memory)
    actor, critic, data = (
        adamw(generator.parameters()),
        adamw(discriminator.parameters()),
        random_images(4096, side, 10),
    )
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data))
    for images, _ in itertools.chain.from_iterable(itertools.repeat(loader)):
        with torch.no_grad():
            generated = model.generator(torch.randn(BATCH, model.latent_size))
        fake, real = discriminator(torch.cat([generated, images])).chunk(2)
        (softplus(fake).mean() + softplus(-real).mean()).backward()
        critic.step()
        critic.zero_grad()
        model.discriminator.requires_grad_(False)
        softplus(-model.discriminator(generator(torch.randn(BATCH, model.latent_size)))).mean().backward()
        model.discriminator.requires_grad_(True)
        actor.step()
        actor.zero_grad()


def compare(side: int, width: int, folder: str) -> list[str]:
    flags = ["model=gan", f"model.width={width}", "task=gan", "engine=ddp", f"trainer.batch_size={2 * BATCH}"]
    flags += [f"+data.train={{_target_:harness.data.builtin.random_images,length:4096,size:{side},num_classes:10}}"]
    flags += [f"{key}={ENDLESS}" for key in ("trainer.max_steps", "checkpoint.every")]
    flags += ["launch.nproc=2", "launch.device=cpu", "launch.threads=1", "loader.workers=0", f"hydra.run.dir={folder}"]
    jobs = [Job(lambda: [start_command(["train", *flags])], 2, after_the_harness_updates, UPDATES)]
    try:
        for ours in (False, True):
            jobs.append(
                Job(partial(start_ranks, 2, partial(hand_written, side, width, ours)), 2, steps_at_least=UPDATES)
            )
        own, *others = zip(*([job.seconds_a_step() for job in jobs] for _ in range(ROUNDS)), strict=True)
    finally:
        for job in jobs:
            job.close()
    ratios = [median_with_interval([ours / theirs for ours, theirs in zip(own, it, strict=True)]) for it in others]
    return [f"{UPDATES * statistics.median(own) * 1000:.1f}", *ratios]


if __name__ == "__main__":
    rows: list[list[object]] = []
    for name, sizes in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append([name, *compare(*sizes, folder)])
    print(table(["GAN", "ms", "Against the hand-written loop", "With the same collectives"], rows))

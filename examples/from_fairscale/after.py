"""before.py, ported. It gives the same weights, and on any other engine too. In this folder, run:

python after.py        (on all GPUs, or on the CPU; or under torchrun, as before)
"""

from functools import partial

import torch
from problem import BATCH_SIZE, CLIP, INIT_SCALE, LR, STEPS, Net, loss_of, points

import harness


def train() -> None:
    trainer = harness.Trainer(
        Net,
        optimizer=partial(torch.optim.SGD, lr=LR, momentum=0.9),
        engine="fairscale",
        precision={"name": "fp16", "init_scale": INIT_SCALE},
        trainer={"batch_size": BATCH_SIZE, "clip_norm": CLIP, "shuffle": False},
    )
    batches = trainer.batches(points(BATCH_SIZE * STEPS, seed=0))
    while trainer.steps < STEPS:
        trainer.step(next(batches), loss=loss_of)
        if trainer.steps == STEPS // 2:
            trainer.lr /= 10

    accuracy = trainer.validate(points(200, seed=1))["val/accuracy"]
    weights = trainer.state_dict()
    if trainer.rank == 0:
        torch.save(weights, "after.pt")
        print("accuracy", accuracy)


if __name__ == "__main__":  # the ranks import this file
    harness.launch(train)

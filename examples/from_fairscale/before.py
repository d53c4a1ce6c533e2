"""A typical fairscale script. after.py is its port. It needs GPUs. In this folder, run:

torchrun --nproc-per-node=2 before.py
"""

import os

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel
from fairscale.optim.grad_scaler import ShardedGradScaler
from problem import BATCH_SIZE, CLIP, INIT_SCALE, LR, STEPS, Net, loss_of, points
from torch.utils.data import DataLoader, DistributedSampler

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")

options = {"mixed_precision": True, "fp32_reduce_scatter": True}
model = Net().to(device)
for index, block in enumerate(model.blocks):
    model.blocks[index] = FullyShardedDataParallel(block, **options)
model = FullyShardedDataParallel(model, **options)
optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)  # only after wrapping
scaler = ShardedGradScaler(init_scale=INIT_SCALE)


def loader(dataset: torch.utils.data.Dataset) -> DataLoader:
    return DataLoader(dataset, BATCH_SIZE // dist.get_world_size(), sampler=DistributedSampler(dataset, shuffle=False))


for step, batch in enumerate(loader(points(BATCH_SIZE * STEPS, seed=0)), start=1):
    with torch.autocast(device.type, torch.float16):
        loss = loss_of(model, [tensor.to(device) for tensor in batch])
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    model.clip_grad_norm_(CLIP)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step == STEPS // 2:
        for group in optimizer.param_groups:
            group["lr"] /= 10

model.eval()
counts = torch.zeros(2, device=device)  # hits, and samples. The sampler repeats some if the ranks do not divide them.
with torch.no_grad(), torch.autocast(device.type, torch.float16):
    for inputs, labels in loader(points(200, seed=1)):
        counts[0] += (model(inputs.to(device)).argmax(1) == labels.to(device)).sum()
        counts[1] += len(labels)
dist.all_reduce(counts)

weights = model.state_dict()  # on every rank, or it hangs
if dist.get_rank() == 0:
    torch.save({name: tensor.cpu() for name, tensor in weights.items()}, "before.pt")
    print("accuracy", (counts[0] / counts[1]).item())
dist.barrier()
dist.destroy_process_group()

"""The least that a torchrun script does before its first FSDP2 step: the yardstick for start-up time."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = torch.nn.Linear(32, 32)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(2, 32)).sum().backward()
optimizer.step()
print("step 1", flush=True)
dist.destroy_process_group()

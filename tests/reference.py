"""The independent answer: a plain single-process PyTorch loop that shares no code with the harness."""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.utils.data import default_collate


def start_weights(model, path="start.safetensors"):
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, path)
    return path


def fresh(kind, **options):
    torch.manual_seed(1)
    return kind(**options)


def mean_loss(model, samples):
    inputs, targets = default_collate(samples)
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def in_order(dataset, batch_size, drop_last=True):
    starts = range(0, len(dataset) - (batch_size - 1 if drop_last else 0), batch_size)
    while True:
        yield from ([dataset[i] for i in range(start, min(start + batch_size, len(dataset)))] for start in starts)


def train(model, batches, steps, optimizer, clip=float("inf"), factor=lambda _: 1.0, after_step=lambda: None):
    """Returns the losses, the gradient norms and the optimizer."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer_of(model, optimizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    losses, norms = [], []
    for _, samples in zip(range(steps), batches, strict=False):
        loss = mean_loss(model, samples)
        loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(trainable, clip)))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        after_step()
    return losses, norms, optimizer


def adamw(groups, **options):
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, **options)


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.1)


def optimizer_of(model, kind=sgd):
    """With no decay on vectors."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, others = [p for p in trainable if p.dim() >= 2], [p for p in trainable if p.dim() < 2]
    return kind([{"params": matrices}, {"params": others, "weight_decay": 0.0}])

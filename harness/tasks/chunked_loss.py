"""A language model's head and its cross-entropy together, over a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.engines.compilation import compiled_with_the_model
from harness.tasks.deferred_logits import DeferredLogits, Step
from harness.tasks.supervised import IGNORE

# Each takes two fp32 copies of its logits; or up to seven to differentiate scaling or capping, and is then smaller.
_CHUNKS = 8
_FEWEST_ROWS = 32


def summed_loss(logits: DeferredLogits, targets: Tensor, smoothing: float) -> Tensor:
    """The cross-entropy, added up over the targets that are not ignored."""
    return _Loss.apply(*_operands(logits), targets, logits.steps, smoothing, torch.is_grad_enabled())


def losses_and_guesses(logits: DeferredLogits, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy and likeliest token, with no gradients."""
    hidden, weight, bias = _operands(logits)
    losses, guesses = [], []
    with torch.no_grad():
        for rows in _chunks(len(targets), follows_steps=False):
            scores = _finished(_head(hidden[rows], weight, bias), logits.steps)
            guesses.append(scores.argmax(1))
            losses.append(torch.nn.functional.cross_entropy(scores, targets[rows], reduction="none"))
            del scores
    return torch.cat(losses), torch.cat(guesses)


def _operands(logits: DeferredLogits) -> tuple[Tensor, Tensor, Tensor | None]:
    """In the type that the head computes in. The weight is transposed, and none of them is a Parameter itself."""
    hidden, head, device = logits.hidden.flatten(0, -2), logits.head, logits.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    return hidden.to(dtype), head.weight.t().to(dtype), None if head.bias is None else head.bias.clone().to(dtype)


def _chunks(count: int, follows_steps: bool) -> Iterator[slice]:
    size = max(_FEWEST_ROWS, -(-count // (_CHUNKS * (3 if follows_steps else 1))))
    return (slice(start, start + size) for start in range(0, max(1, count), size))


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return hidden @ weight if bias is None else torch.addmm(bias, hidden, weight)


def _finished(scores: Tensor, steps: tuple[Step, ...]) -> Tensor:
    for step in steps:
        scores = step(scores)
    return scores.float()


class _Loss(torch.autograd.Function):
    """The gradients are made in forward, while each chunk's logits are there, so that nothing is computed twice.

    Not in fp16: there they would underflow without the loss scale, which only backward knows.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, weight, bias, targets, ctx.steps, ctx.smoothing, has_grad = arguments
        ctx.is_late = hidden.dtype == torch.float16
        wanted = [it and has_grad and not ctx.is_late for it in ctx.needs_input_grad[:3]]
        total, gradients = _run(hidden, weight, bias, targets, ctx.steps, ctx.smoothing, wanted, None)
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.is_late else gradients))
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.is_late:
            gradients = _run(*ctx.saved_tensors, ctx.steps, ctx.smoothing, ctx.needs_input_grad[:3], scale)[1]  # type: ignore[call-arg]
        else:
            gradients = [None if it is None else it * scale for it in ctx.saved_tensors]
        return *gradients, None, None, None, None


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    steps: tuple[Step, ...],
    smoothing: float,
    wanted: list[bool],
    scale: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss, and those of the first three arguments' gradients that are `wanted`, in fp32."""
    total, width = hidden.new_zeros((), dtype=torch.float32), weight.shape[1]
    shapes = (hidden.shape, weight.shape[::-1], (width,))
    of_hidden, of_weight, of_bias = (
        total.new_zeros(it) if wants else None for it, wants in zip(shapes, wanted, strict=True)
    )
    follows_steps = bool(steps) and any(wanted)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _chunks(len(targets), follows_steps):
            raw = _head(hidden[rows], weight, bias).requires_grad_(follows_steps)
            with torch.set_grad_enabled(follows_steps):
                scores = _finished(raw, steps) if steps else raw
            graph = (scores, raw) if follows_steps else None
            del raw
            loss, scores = _cross_entropy(scores.detach(), targets[rows, None], smoothing, scale, any(wanted))
            total += loss
            if scores is not None:
                scores = torch.autograd.grad(*graph, scores)[0] if graph else scores
                if of_hidden is not None:
                    of_hidden[rows] = scores @ weight.t()
                if of_weight is not None and scores.dtype == torch.float32:
                    of_weight.addmm_(scores.t(), hidden[rows])
                elif of_weight is not None:
                    of_weight += scores.t() @ hidden[rows]
                if of_bias is not None:
                    of_bias += scores.sum(0, dtype=torch.float32)
            del scores, graph
    return total, [of_hidden, None if of_weight is None else of_weight.t(), of_bias]


@compiled_with_the_model
def _cross_entropy(
    scores: Tensor, targets: Tensor, smoothing: float, scale: Tensor | None, with_gradient: bool
) -> tuple[Tensor, Any]:
    """A chunk's summed loss; and its gradient, in the type of the scores. `targets` is a column."""
    counts, labels, dtype, width = targets != IGNORE, targets.clamp(min=0), scores.dtype, scores.shape[1]
    scores = scores.log_softmax(1, dtype=torch.float32)
    losses = -scores.gather(1, labels)
    losses = (1 - smoothing) * losses - smoothing * scores.mean(1, keepdim=True) if smoothing else losses
    total = torch.where(counts, losses, 0).sum()
    if not with_gradient:
        return total, None
    # The softmax, less the smoothed one-hot target.
    scores = scores.exp_().sub_(smoothing / width) if smoothing else scores.exp_()
    if torch.compiler.is_compiling():  # this fuses into one kernel, whereas a scatter would need the fp32 copy
        scores = scores - (torch.arange(width, device=scores.device) == labels) * (1 - smoothing)
    else:
        scores.scatter_(1, labels, scores.gather(1, labels) - (1 - smoothing))
    return total, scores.mul_(counts if scale is None else counts * scale).to(dtype)

"""Computes a language model's head and its cross-entropy together, a chunk of rows at a time, to save memory.

`CausalLM` calls this module with the `DeferredLogits` that a large head returned. torch's `linear_cross_entropy` is not
used: it took 1.8 times as long on a CPU, and it does not chunk with label smoothing or capped logits.

A *row* is the logits of one token. Under context parallelism, each rank takes some of the rows. Under tensor
parallelism, each rank has a slice of the vocabulary, and the ranks exchange one number per row to normalise the
softmax. That technique is known as loss parallelism.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from harness.engines.transforms.compilation import compiled_with_the_model
from harness.parallel.groups import Group
from harness.parallel.tensor import own_rows
from harness.tasks.deferred_logits import DeferredLogits, LogitOp, apply_ops, compute_dtype
from harness.tasks.supervised import IGNORE

# A chunk takes the memory of two fp32 copies of its logits. Differentiating through a scaling or capping of the
# logits takes up to seven copies, so the rows are then cut into three times as many chunks.
_CHUNKS = 8
_MIN_ROWS_PER_CHUNK = 32


class _Options(NamedTuple):
    """Everything that the loss depends on besides tensors."""

    ops: tuple[LogitOp, ...]
    smoothing: float
    z_weight: float
    group: Group  # the ranks among which the vocabulary is split
    vocabulary: int
    by_row: bool  # whether the result has a loss for each row, and not their sum
    is_grad_enabled: bool


def summed_loss(logits: DeferredLogits, targets: Tensor, smoothing: float, z_weight: float) -> tuple[Tensor, Tensor]:
    """Collective. Return two sums over the rows of `logits`: the whole loss, and the z-loss alone.

    A row's loss is its cross-entropy with label `smoothing`, plus its z-loss: `z_weight` times the squared
    log-partition. `targets` has one label per row, and rows whose label is -100 do not count.
    """
    split = logits.head_split
    total, z_total = _apply(logits, targets, smoothing, z_weight, by_row=False)
    total = split.tokens.all_reduce(split.vocabulary.all_reduce(total))
    return total, split.tokens.all_reduce(split.vocabulary.all_reduce(z_total)) if z_weight else z_total


def losses_by_row(logits: DeferredLogits, targets: Tensor, smoothing: float, z_weight: float) -> Tensor:
    """Collective. Return each row's loss. `logits`, `targets`, `smoothing` and `z_weight` are as in `summed_loss`."""
    split = logits.head_split
    losses, _ = _apply(logits, targets, smoothing, z_weight, by_row=True)
    return split.tokens.gather(split.vocabulary.all_reduce(losses), 0, len(targets))


def _apply(logits: DeferredLogits, targets: Tensor, smoothing: float, z_weight: float, by_row: bool) -> Any:
    """Return this rank's contribution to the loss, and to the summed z-loss. The caller combines those of all ranks."""
    split, vocabulary = logits.head_split, logits.shape[-1]
    options = _Options(logits.ops, smoothing, z_weight, split.vocabulary, vocabulary, by_row, torch.is_grad_enabled())
    return _ChunkedLoss.apply(options, *_operands(logits), split.tokens.chunk(targets, 0))


@torch.no_grad()
def losses_and_predictions(logits: DeferredLogits, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Collective. Return each row's cross-entropy between `logits` and the flat `targets`, and its likeliest token."""
    (group, token_group), (hidden, weight, bias) = logits.head_split, _operands(logits)
    own_targets, losses, predictions = token_group.chunk(targets, 0), [], []
    for rows in _chunks(len(own_targets), _CHUNKS):
        scores = apply_ops(linear(hidden[rows], weight.t(), bias), logits.ops).float()
        if group.size == 1:
            predictions.append(scores.argmax(1))
            losses.append(cross_entropy(scores, own_targets[rows], reduction="none"))
        else:
            chunk_losses, chunk_predictions = _scored_together(scores, own_targets[rows], group, logits.shape[-1])
            losses.append(chunk_losses)
            predictions.append(chunk_predictions)
        del scores  # frees this chunk before the next one is allocated
    all_losses = token_group.gather(torch.cat(losses), 0, len(targets))
    return all_losses, token_group.gather(torch.cat(predictions), 0, len(targets))


def _scored_together(scores: Tensor, targets: Tensor, group: Group, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Collective. Return each row's loss and likeliest token, from the `scores` of this rank's vocabulary slice."""
    labels, is_here = own_rows(targets, group, vocabulary)
    best, token = scores.max(1)
    target_score = scores.gather(1, labels[:, None])[:, 0].where(is_here, 0)
    own = [scores.logsumexp(1), target_score, best, token + group.span(vocabulary)[0]]
    partitions, target_scores, bests, tokens = group.gather(torch.stack(own)[None].double(), 0, group.size).unbind(1)
    losses = (partitions.logsumexp(0) - target_scores.sum(0)).where(targets != IGNORE, 0)
    return losses.float(), tokens.gather(0, bests.argmax(0, keepdim=True))[0].long()


def _operands(logits: DeferredLogits) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return this rank's input rows, the head's transposed weight, and its bias, all in the head's compute dtype.

    The weight is transposed and the bias is cloned, so none of the three results is a Parameter object.
    """
    hidden, head = logits.head_split.tokens.chunk(logits.hidden.flatten(0, -2), 0), logits.head
    dtype = compute_dtype(hidden)
    return hidden.to(dtype), head.weight.t().to(dtype), None if head.bias is None else head.bias.clone().to(dtype)


def _chunks(rows: int, chunks: int) -> list[slice]:
    """Return slices that cover this many `rows`. There are at most `chunks` slices, and at least one."""
    size = max(_MIN_ROWS_PER_CHUNK, -(-rows // chunks))
    return [slice(start, start + size) for start in range(0, max(1, rows), size)]


class _ChunkedLoss(torch.autograd.Function):
    """The head and the loss as one autograd function, which usually computes each chunk's logits only once.

    Forward computes the gradients of the summed loss while a chunk's logits exist, and backward only scales them.

    In two cases, the gradients need a factor that only backward knows. In fp16, they would underflow without the loss
    scale. If the result has a loss for each row, they depend on the weight that the caller gives each row. In both
    cases, backward recomputes the logits and computes the gradients.
    """

    @staticmethod
    def forward(ctx: Any, options: _Options, *tensors: Any) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.recomputes = options, options.by_row or tensors[0].dtype == torch.float16
        needs_grad = [needed and options.is_grad_enabled and not ctx.recomputes for needed in ctx.needs_input_grad[1:4]]
        terms, gradients = _loss_and_gradients(options, tensors, needs_grad, None)
        ctx.save_for_backward(*(tensors if ctx.recomputes else gradients))
        ctx.mark_non_differentiable(z_total := terms[:, 1].sum())
        return terms.sum(1) if options.by_row else terms.sum(), z_total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _z_scale: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.recomputes:
            tensors = ctx.saved_tensors
            scales = scale.expand(len(tensors[0]))[:, None]
            _, gradients = _loss_and_gradients(ctx.options, tensors, ctx.needs_input_grad[1:4], scales)
        else:
            gradients = [None if gradient is None else gradient * scale for gradient in ctx.saved_tensors]
        return None, *gradients, None


def _loss_and_gradients(
    options: _Options, tensors: Any, needs_grad: list[bool], scales: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """Compute the losses and their gradients, chunk by chunk. The `del` statements free a chunk's logits early.

    Args:
        options: The settings of the loss.
        tensors: The head's input, its transposed weight, its bias, and the targets.
        needs_grad: Whether to compute the gradient of the input, of the weight, and of the bias.
        scales: A factor for each row's gradient, or None.

    Returns:
        First, a tensor of shape (rows, 2) with each row's cross-entropy and z-loss. If the vocabulary is split, these
        values must still be summed over the ranks. Second, the fp32 gradients of the total loss with respect to the
        input, the weight and the bias, with None for each gradient that is not needed.
    """
    hidden, weight, bias, targets = tensors
    terms = hidden.new_zeros((len(targets), 2), dtype=torch.float32)
    shapes = hidden.shape, weight.shape[::-1], weight.shape[1:]
    hidden_grad, weight_grad, bias_grad = (
        terms.new_zeros(shape) if needed else None for shape, needed in zip(shapes, needs_grad, strict=True)
    )
    # Autograd differentiates only `options.ops`, which are the model's scaling or capping of the logits. The gradients
    # of the loss and of the head are written by hand.
    differentiates_ops = bool(options.ops) and any(needs_grad)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _chunks(len(targets), 3 * _CHUNKS if differentiates_ops else _CHUNKS):
            head_output = linear(hidden[rows], weight.t(), bias).requires_grad_(differentiates_ops)
            with torch.set_grad_enabled(differentiates_ops):
                scores = apply_ops(head_output, options.ops).float() if options.ops else head_output
            graph = (scores, head_output) if differentiates_ops else None
            del head_output
            part = _part_of_softmax(scores.detach(), targets[rows, None], options.group, options.vocabulary)
            weights, scale = (options.smoothing, options.z_weight), None if scales is None else scales[rows]
            terms[rows], grad = _cross_entropy(
                scores.detach(), targets[rows, None], *weights, scale, any(needs_grad), part
            )
            del scores
            if graph:
                grad = torch.autograd.grad(*graph, grad)[0]
            if hidden_grad is not None:
                hidden_grad[rows] = grad @ weight.t()
            if weight_grad is not None:
                if grad.dtype == torch.float32:
                    weight_grad.addmm_(grad.t(), hidden[rows])
                else:
                    weight_grad += grad.t() @ hidden[rows]
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=torch.float32)
            del grad, graph
    return terms, [hidden_grad, None if weight_grad is None else weight_grad.t(), bias_grad]


class _SoftmaxPart(NamedTuple):
    """What a rank with only a slice of the vocabulary needs for a chunk's loss. Each tensor has the shape (rows, 1)."""

    log_partition: Tensor  # over the whole vocabulary
    labels: Tensor  # each target's index in this rank's slice of the vocabulary
    is_here: Tensor  # whether this rank has the target's score
    vocabulary: int


def _part_of_softmax(scores: Tensor, targets: Tensor, group: Group, vocabulary: int) -> _SoftmaxPart | None:
    """Collective. Return the `_SoftmaxPart` for this rank's `scores`, or None if the vocabulary is not split."""
    if group.size == 1:
        return None
    partitions = group.gather(scores.float().logsumexp(1)[None], 0, group.size)
    return _SoftmaxPart(partitions.logsumexp(0)[:, None], *own_rows(targets, group, vocabulary), vocabulary)


@compiled_with_the_model
def _cross_entropy(
    scores: Tensor,
    targets: Tensor,
    smoothing: float,
    z_weight: float,
    scale: Tensor | None,
    with_gradient: bool,
    part: _SoftmaxPart | None,
) -> tuple[Tensor, Any]:
    """Return each row's cross-entropy and z-loss, and the gradient of their sum with respect to `scores`.

    The gradient has the dtype of `scores`, and is None unless `with_gradient` is true. `targets` has the shape
    (rows, 1).
    """
    has_target = targets != IGNORE
    target_weight: Any = 1 - smoothing
    if part is None:
        log_probs = scores.log_softmax(1, dtype=torch.float32)
        labels, vocabulary = targets.clamp(min=0), scores.shape[1]
    else:
        log_probs, labels, vocabulary = scores - part.log_partition, part.labels, part.vocabulary
        target_weight = part.is_here * target_weight
    target_log_probs = log_probs.gather(1, labels)
    losses, z_losses = -target_log_probs * target_weight, torch.zeros_like(target_log_probs)
    if smoothing:
        losses = losses - smoothing / vocabulary * log_probs.sum(1, keepdim=True)
    if z_weight:
        log_partition = scores.gather(1, labels) - target_log_probs if part is None else part.log_partition
        # All ranks know a row's z-loss. Only the rank that has the row's target counts it, so that it is summed once.
        z_losses = z_weight * log_partition.square() * (1 if part is None else part.is_here)
    terms = torch.where(has_target, torch.cat([losses, z_losses], 1), 0)
    if not with_gradient:
        return terms, None
    # The gradient is the softmax minus the smoothed one-hot target. It reuses the memory of `log_probs`.
    grad = log_probs.exp_()
    if z_weight:  # The gradient of the log-partition is the softmax too.
        grad.mul_(1 + 2 * z_weight * log_partition)
    if smoothing:
        grad.sub_(smoothing / vocabulary)
    if torch.compiler.is_compiling():  # this form fuses into one kernel; a scatter would store `grad` in fp32 first
        grad = grad - (torch.arange(grad.shape[1], device=grad.device) == labels) * target_weight
    else:
        grad.scatter_(1, labels, grad.gather(1, labels) - target_weight)
    return terms, grad.mul_(has_target if scale is None else has_target * scale).to(scores.dtype)

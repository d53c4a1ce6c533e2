"""Tensor, context and expert parallelism, which divide the work of a single forward among several ranks.

The ranks of a tensor- or context-parallel group are *peers*: they get the same samples, and each ends up with the whole
loss. One rule makes their gradients right. The job minimises the mean of the peers' losses, each collective call's
backward is its true transpose, and each parameter's gradient is summed over all ranks that hold the same elements.
So whenever the forward is right, the gradients are right, and no plan has to list the weights whose gradients need a
sum.

No module is replaced. A split layer holds an ordinary Parameter with this rank's slice, and its `forward` is wrapped.

A good order of reading:

- `groups`: the differentiable collective calls.
- `model`: applies the three kinds of parallelism to a model.
- `plans` and `tensor`: which linear layers are split, and how they run.
- `sequence` and `context`: how the tokens are divided, and how attention then sees them all.
- `expert`: how tokens travel to their experts.
"""

"""Tensor, context and expert parallelism, which divide the work of a single forward among several ranks.

The ranks of a tensor- or context-parallel group are *peers*: they get the same samples, and each ends up with the whole
loss. Three conventions together make the peers' gradients right:

- The job minimises the mean of the peers' losses.
- The backward of each collective call is the call's true transpose. Unlike in Megatron-LM, the backward of an
  all-reduce is therefore another all-reduce.
- Each parameter's gradient is summed over all ranks that hold the same elements of the parameter.

Whenever the forward is right, the gradients are then right too. A tensor-parallel plan need not list the weights whose
gradients need a sum.

No module is replaced. A split layer holds an ordinary Parameter with this rank's slice, and its `forward` is wrapped.

A good order of reading:

- `groups`: the differentiable collective calls.
- `model`: applies the three kinds of parallelism to a model.
- `plans` and `tensor`: which linear layers are split, and how they run.
- `sequence` and `context`: how the tokens are divided, and how attention still sees all tokens.
- `expert`: how tokens travel to their experts.
"""

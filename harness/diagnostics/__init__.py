"""Checks of the user's code, which stop a job before its first update if the result would be wrong.

`step_checks` decides which checks a training step gets. `evaluation_checks` runs the checks that need eval mode.
`first_step` repeats the first step on an unsharded copy of the model. `losses`, `metrics` and `packing` run the task on
a few samples through a `Trial`, which undoes the effects. `parallel_checks` compares a tensor- or context-parallel
forward with an undivided one. `untrained` looks for learnable tensors that no optimizer has.
"""

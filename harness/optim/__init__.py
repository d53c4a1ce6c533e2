"""Runs any torch optimizer on sharded parameters, schedules its learning rate, and averages the weights.

To follow an optimizer through a run, read the modules in this order:

1. `groups` divides the parameters among optimizers and parameter groups, and `building` calls each constructor.
2. `kinds` decides whether an optimizer can work on flat shards, or needs full parameters.
3. `local` runs one optimizer on this rank, and `owners` sends full parameters to the ranks that update them. `closures`
   runs an optimizer that evaluates the loss itself. `guard` and `tracing` check that an unknown optimizer gives the
   right result on a rank that has only some of the parameters.
4. `sharded` puts all the run's optimizers behind the one object that the training step calls.
5. `saving` writes the state to checkpoints and reads it back, with the help of `common_state` and `packing`.
6. `schedules` gives each group its learning rate for each step, with the help of `lr_factor` and `torch_schedulers`.
"""

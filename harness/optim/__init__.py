"""Running any torch optimizer on sharded parameters; learning rate schedules; and the moving average of the weights.

To follow an optimizer through a run, read the modules in this order:

1. `groups` divides the parameters among optimizers and parameter groups, and `building` calls each constructor.
2. `kinds` decides whether an optimizer can work on flat shards, or needs full parameters.
3. `local` runs one optimizer on this rank, and `owners` sends full parameters to the ranks that update them.
   `closures` runs an optimizer that evaluates the loss itself.
4. `sharded` puts all the run's optimizers behind the one object that the training step calls.
5. `saving` writes the state to checkpoints and reads it back, with the help of `common_state` and `packing`.
"""

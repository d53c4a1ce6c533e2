"""The Trainer and the training loop.

To follow a run, read these modules in order:

- `trainer.py` has the public `Trainer`.
- `build.py` builds the Trainer's components, and loads the checkpoint that the run resumes from.
- `loop.py` decides when to make a step, log, validate and save.
- `step.py` makes one step, and `validation.py` makes one validation.
- `lifecycle.py` has what happens before the first step and after the last.
"""

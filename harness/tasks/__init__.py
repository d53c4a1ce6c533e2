"""Tasks, which define a run's loss and its validation metrics. docs/tasks.md says how to write one.

`task.py` has the protocol, and the adapter through which the harness calls any task. Each built-in task has a module
of its own, and `supervised.py` holds the code that they share.
"""

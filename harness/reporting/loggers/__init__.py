"""Loggers, which send a run's metrics to a tracker. docs/callbacks-and-loggers.md says how to write one."""

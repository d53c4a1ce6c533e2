"""The commands. Only this package composes configs with Hydra: the rest of the harness takes the typed config.

A command passes through four modules in turn. `main` reads the command's name, `composition` has Hydra compose the
config, `sweeps` skips or schedules each job, and `jobs` starts the job's ranks.
"""

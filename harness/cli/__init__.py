"""The commands. Hydra is used only here: the rest of the package takes the typed config.

A command passes through `main`, `composition` (Hydra), `sweeps` and `jobs`, which starts the ranks.
"""

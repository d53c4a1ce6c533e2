"""The commands. Hydra stops here: the rest of the package takes the typed config."""

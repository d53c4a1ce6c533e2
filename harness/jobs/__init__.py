"""What each command does once its config is typed.

Each command has a module, which `harness.cli` calls. `spec.py` and `restored.py` hold what the commands share.
"""

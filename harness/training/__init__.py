"""The trainer and its parts. Start at trainer.py, which builds them, and loop.py, which runs them."""

"""A run's folder: its lock, the checkpoint that it resumes from, and what is on record about it."""

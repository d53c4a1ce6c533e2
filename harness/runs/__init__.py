"""Manages a run's folder: its lock, the checkpoint that the run resumes from, and the run's recorded facts."""

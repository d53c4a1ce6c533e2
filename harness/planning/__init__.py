"""Estimates a job's memory, communication and FLOPs, and chooses the engine and micro-batch size under `auto`."""

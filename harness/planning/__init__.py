"""Estimates a job's memory, communication and arithmetic, and makes the `auto` choices that rest on those estimates."""

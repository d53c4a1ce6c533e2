"""Losses and metrics. docs/your-own.md says what a task of your own needs."""

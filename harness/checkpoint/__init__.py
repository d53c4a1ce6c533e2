"""The checkpoint format, and reading weights from other formats. docs/checkpoints.md describes both."""

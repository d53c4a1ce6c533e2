"""The CUDA tests and the GPU benchmark, for a machine with GPUs and no network. docs/testing.md has the commands."""

"""Speed and memory measurements. docs/benchmarks.md has the commands and the current figures."""

"""Where metrics go. docs/callbacks-and-loggers.md says how to write a logger."""

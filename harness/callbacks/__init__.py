"""The `Callback` protocol, and the built-in callbacks, which use only the public members of `harness.Trainer`."""

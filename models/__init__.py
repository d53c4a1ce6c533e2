"""Plain single-device models. They import nothing from the harness, and install as `harness.models`."""

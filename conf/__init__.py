"""Hydra's config groups. Installs as `harness.conf`."""

"""Noticing a rank that is stuck, dead or slow, and saying where it stands."""

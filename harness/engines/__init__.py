"""The engines behind one interface (base.Engine). Nothing outside this package knows which of them runs.

Importing the package does not import torch, so that `support` can check a config first.
"""

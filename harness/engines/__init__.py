"""The engines, which spread a model over the ranks, behind one interface: `base.Engine`.

No code outside this package knows which engine runs. Importing the package does not import torch, so `support` can
check a config before torch is loaded.
"""

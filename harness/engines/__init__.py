"""The engines, which spread a model over the ranks.

An *engine* is FSDP2, FSDP1, fairscale's FSDP or DDP behind one interface, `base.Engine`. The engine's *schedule* says
who decides when to unshard and reduce: the library's own hooks (`native`), or the harness (`on_demand`).

No code outside this package knows which engine runs. Importing the package does not import torch, so the module
`support` can check a config before torch is loaded.
"""

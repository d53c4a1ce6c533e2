"""The on-demand schedule, on which the harness, and not the library's hooks, decides when to unshard and reduce.

A model may therefore use its parameters anywhere, change them, and run different units on different ranks.

A good order of reading:

- `bindings`: the user's Parameter objects, which intercept any operation while they are sharded.
- `engine`: the passes, and all else that the engines have in common.
- `sharded` and `unsharding`: when the sharding engines unshard, reshard and reduce a unit.
- `collective_schedule`: how ranks that run different units still make their collective calls in one order.
- `fsdp2`, `fsdp1`, `fairscale` and `ddp`: the calls into each library.
"""

"""The on-demand schedule, on which the harness decides when to unshard and reduce.

The *library*, which is FSDP2, FSDP1, fairscale or DDP, makes the collective calls, but its hooks decide nothing. A
model may therefore use its parameters anywhere, change them, and run different blocks on different ranks.

A *unit* is a module whose parameters are unsharded together, usually one block. A *pass* is one run of the model: the
forward and backward of one micro-batch, or one call without gradients.

A good order of reading:

- `bindings`: the user's Parameter objects, which intercept any operation while they are sharded.
- `engine`: running a pass, and everything else that the engines have in common.
- `sharded` and `unsharding`: when the sharding engines unshard, reshard and reduce a unit.
- `collective_schedule`: how ranks that run different units still make their collective calls in one order.
- `fsdp2`, `fsdp1`, `fairscale` and `ddp`: the calls into each library.
"""

"""Building a model, putting it on an engine, and giving it its initial weights: seeded, deferred or pretrained.

Start reading at `sharding.shard_model`, which calls the other modules in order.
"""

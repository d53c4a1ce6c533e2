"""The changes that engines make to a model besides sharding it.

They are activation checkpointing and offload, compilation, mixed precision, quantisation and the splitting of layers.
"""

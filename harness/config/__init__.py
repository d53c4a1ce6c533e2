"""The typed config, its checks, and building the objects that it names. Importing it does not import torch."""

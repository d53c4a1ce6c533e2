"""Building a model and giving it its first weights: seeded, deferred or pretrained."""

"""Published models and other programs' weights: fetching, reading and converting them, and fitting them to a model.

`harness.init.weights` chains these steps for loading, and `harness.export` runs some of them in reverse.
"""

"""The on-demand schedule: the harness decides when to gather and reduce, so that a model may do anything."""

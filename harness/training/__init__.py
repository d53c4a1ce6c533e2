"""Building the model, the update, validation, and the jobs that use them: train, evaluate, verify, plan."""

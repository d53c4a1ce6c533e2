_target_: harness.tasks.regression.Regression
criterion: mse # or l1, or huber

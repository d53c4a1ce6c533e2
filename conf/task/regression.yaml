_target_: harness.tasks.regression.Regression
criterion: mse # mse, l1 or huber

_target_: harness.tasks.generative.Adversarial

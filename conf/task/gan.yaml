_target_: harness.tasks.generative.GAN

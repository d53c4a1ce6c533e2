_target_: harness.tasks.generative.Diffusion
sampling_steps: 20

_target_: harness.tasks.causal_lm.CausalLM
label_smoothing: 0.0

_target_: harness.models.hf.causal_lm
name: ??? # a hub name or a folder
pretrained: true

_target_: harness.models.hf.causal_lm
name: ??? # a hub name or a folder
pretrained: true
revision: null # a branch, tag or commit on the hub

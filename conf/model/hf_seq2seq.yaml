_target_: harness.models.hf.seq2seq
name: ??? # a hub name or a folder
pretrained: true
revision: null # a branch, tag or commit on the hub

_target_: harness.models.hf.seq2seq
name: ??? # a name on the Hugging Face hub, or a folder
pretrained: true
revision: null # a branch, tag or commit on the hub

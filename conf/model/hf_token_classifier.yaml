_target_: harness.models.hf.token_classifier
name: ??? # a name on the Hugging Face hub, or a folder
num_labels: auto
pretrained: true
revision: null # a branch, tag or commit on the hub

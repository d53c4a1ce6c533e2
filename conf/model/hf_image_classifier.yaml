_target_: harness.models.hf.image_classifier
name: ??? # a hub name or a folder
num_labels: auto
pretrained: true
revision: null # a branch, tag or commit on the hub

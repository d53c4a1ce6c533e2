_target_: harness.models.timm_zoo.build
name: ??? # a timm model such as resnet50.a1_in1k, a name on the Hugging Face hub, or a folder
num_classes: auto
pretrained: true
revision: null # a branch, tag or commit on the hub

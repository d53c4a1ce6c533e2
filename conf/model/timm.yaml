_target_: harness.models.timm_zoo.build
name: ??? # one of timm's, such as resnet50.a1_in1k; a hub name; or a folder
num_classes: auto
pretrained: true
revision: null # a branch, tag or commit on the hub

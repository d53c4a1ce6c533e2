_target_: harness.models.resnet.ResNet
num_classes: auto
in_channels: auto
depths: [2, 2, 2, 2]
width: 64

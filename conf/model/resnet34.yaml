_target_: harness.models.resnet.ResNet
num_classes: auto
in_channels: auto
depths: [3, 4, 6, 3]
width: 64

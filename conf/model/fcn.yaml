_target_: harness.models.fcn.FCN
num_classes: auto
in_channels: auto
width: 32
layers: 3

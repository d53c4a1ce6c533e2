_target_: harness.models.cnn.CNN
num_classes: auto
in_channels: auto
widths: [32, 64]
grid: 2
dropout: 0.0

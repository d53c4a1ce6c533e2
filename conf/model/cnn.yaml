_target_: harness.models.cnn.CNN
num_classes: auto
in_channels: auto
widths: [32, 64, 128]
grid: 4
dropout: 0.2

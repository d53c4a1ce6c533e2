_target_: harness.models.cnn.MirroredCNN
num_classes: auto
image_size: auto
in_channels: auto
widths: [32, 64, 128]
hidden: 128

_target_: harness.models.torchvision_zoo.build
name: resnet18
num_classes: auto
weights: null # or published ones, such as DEFAULT

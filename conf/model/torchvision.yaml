_target_: harness.models.torchvision_zoo.build
name: resnet18
num_classes: auto
weights: null # the name of published weights, such as DEFAULT; null loads none

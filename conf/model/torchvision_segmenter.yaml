_target_: harness.models.torchvision_zoo.segmenter
name: deeplabv3_resnet50
num_classes: auto
weights: null # the name of published weights, such as DEFAULT; null loads none

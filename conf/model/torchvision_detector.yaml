_target_: harness.models.torchvision_zoo.detector
name: fasterrcnn_resnet50_fpn
num_classes: auto # with the background
image_size: auto # the side to which the model resizes its input
weights: null # the name of published weights, such as DEFAULT; null loads none

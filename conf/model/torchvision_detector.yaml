_target_: harness.models.torchvision_zoo.detector
name: fasterrcnn_resnet50_fpn
num_classes: auto # with the background
image_size: null # the side to which the model resizes its input; null keeps the data's size
weights: null # the name of published weights, such as DEFAULT; null loads none

_target_: harness.tasks.segmentation.Segmentation
ignore_index: 255
class_weights: null # a list, a mapping from class names, or balanced
label_smoothing: 0.0

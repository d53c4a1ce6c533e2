_target_: harness.tasks.segmentation.Segmentation
ignore_index: auto # the label of ignored pixels; auto means 255, but stops the job if 255 seems to be a class
class_weights: null # a list, a mapping from class names, or balanced
label_smoothing: 0.0

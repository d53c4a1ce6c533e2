_target_: harness.tasks.classification.Classification
label_smoothing: 0.0

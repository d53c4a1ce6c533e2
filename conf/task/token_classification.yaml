_target_: harness.tasks.token_classification.TokenClassification
label_smoothing: 0.0

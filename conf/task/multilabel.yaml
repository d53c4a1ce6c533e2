_target_: harness.tasks.multilabel.MultiLabel
threshold: 0.5
pos_weight: null # a number, or one for each label

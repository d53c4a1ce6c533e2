_target_: harness.tasks.multilabel.MultiLabel
threshold: 0.5
pos_weight: null # the weight of positive samples: one number, or one for each label

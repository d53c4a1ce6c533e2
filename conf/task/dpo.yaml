_target_: harness.tasks.dpo.DPO
_recursive_: false # the task builds its reference model itself, so that no rank ever holds all of a large one
beta: 0.1
label_smoothing: 0.0 # the share of pairs that are thought to be labelled the wrong way round
dropout: false # whether the model's dropout stays on in training
reference: null # the reference model's _target_ and arguments; null means the model as the run began
reference_weights: null # any source that init.weights takes

_target_: harness.tasks.dpo.DPO
_recursive_: false # the task builds its reference, so that a large one is never whole
beta: 0.1
label_smoothing: 0.0 # the share of pairs that are thought to be labelled the wrong way round
dropout: false # whether the model's dropout is on
reference: null # a model's _target_ and arguments; null is the model as the run began
reference_weights: null # any source that init.weights takes

_target_: harness.tasks.distillation.Distillation
_recursive_: false # the task builds its teacher itself, so that no rank ever holds all of a large one
teacher: null # a model's _target_ and arguments, or ema; null takes the model of the run in teacher_weights
teacher_weights: null # any source that init.weights takes
teacher_dtype: null # bf16 halves the teacher's memory
temperature: 2.0
alpha: 0.5 # the teacher's share of the loss
label_smoothing: 0.0

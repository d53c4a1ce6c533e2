_target_: harness.tasks.speech.Speech
label_smoothing: 0.0
generate: {} # arguments of the model's generate; null validates by the loss alone

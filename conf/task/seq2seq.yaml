_target_: harness.tasks.seq2seq.Seq2Seq
label_smoothing: 0.0
max_new_tokens: null # the most tokens that `harness predict` generates; null means the run's data.max_target_length

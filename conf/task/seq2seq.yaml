_target_: harness.tasks.seq2seq.Seq2Seq
label_smoothing: 0.0
max_new_tokens: 128 # in harness predict

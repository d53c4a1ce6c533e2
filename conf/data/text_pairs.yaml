train_path: null
val_path: null
val_fraction: 0.1 # the share that is held out for validation if there is no val_path
source_column: source
target_column: target
prefix: "" # text to put before each source, such as T5's "summarize: "
tokenizer: ${oc.select:model.name,null}
max_length: 256 # longer texts are cut to this many tokens
max_target_length: null # targets are cut to this many tokens; null means 128, but stops the job if one would be cut
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
quoted: null # whether a TSV file quotes its cells; null detects it
train:
  _target_: harness.data.text_pairs.text_pairs
  split: train
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  source_column: ${data.source_column}
  target_column: ${data.target_column}
  prefix: ${data.prefix}
  tokenizer: ${data.tokenizer}
  max_length: ${data.max_length}
  max_target_length: ${data.max_target_length}
  encoding: ${data.encoding}
  quoted: ${data.quoted}
val:
  _target_: harness.data.text_pairs.text_pairs
  split: val
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  source_column: ${data.source_column}
  target_column: ${data.target_column}
  prefix: ${data.prefix}
  tokenizer: ${data.tokenizer}
  max_length: ${data.max_length}
  max_target_length: ${data.max_target_length}
  encoding: ${data.encoding}
  quoted: ${data.quoted}

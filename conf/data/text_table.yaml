train_path: null
val_path: null
val_fraction: 0.1 # the share that is held out for validation, by a hash of the content, if there is no val_path
split_seed: 0
text_column: text # the column with the text, or two columns for pairs of texts: [premise, hypothesis]
label_column: label
tokenizer: ${oc.select:model.name,null}
max_length: 256 # longer texts are cut to this many tokens
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
quoted: null # whether a TSV file quotes its cells; null detects it
split_by: null # what decides which samples are held out: their `content` or their `position`; null means content
odd_labels: null # whether to `refuse`, `drop` or `keep` rows of totals and labels such as NA; null means refuse
train:
  _target_: harness.data.text_table.text_table
  split: train
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  text_column: ${data.text_column}
  label_column: ${data.label_column}
  tokenizer: ${data.tokenizer}
  max_length: ${data.max_length}
  encoding: ${data.encoding}
  quoted: ${data.quoted}
  split_by: ${data.split_by}
  odd_labels: ${data.odd_labels}
val:
  _target_: harness.data.text_table.text_table
  split: val
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  split_seed: ${data.split_seed}
  text_column: ${data.text_column}
  label_column: ${data.label_column}
  tokenizer: ${data.tokenizer}
  max_length: ${data.max_length}
  encoding: ${data.encoding}
  quoted: ${data.quoted}
  split_by: ${data.split_by}
  odd_labels: ${data.odd_labels}

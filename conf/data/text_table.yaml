train_path: null
val_path: null
val_fraction: 0.1 # held out by content if there is no val_path
split_seed: 0
text_column: text # or two, for pairs: [premise, hypothesis]
label_column: label
tokenizer: ${oc.select:model.name,null}
max_length: 256 # tokens; longer texts are cut
encoding: null # null detects it
quoted: null # whether a TSV file quotes its cells; null detects it
split_by: null # content; position is the first release's way, which its runs keep
odd_labels: null # refuse, drop or keep totals rows and labels such as NA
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

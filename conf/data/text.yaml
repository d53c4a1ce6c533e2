path: ??? # a file, a folder, a pattern, or a list of them
val_path: null
val_fraction: 0.02 # held out by content if there is no val_path
tokenizer: ${oc.select:model.name,bytes} # bytes, a hub name or a folder
seq_len: 256
text_field: text # of JSON, Parquet or Arrow
encoding: null # null detects it
bos: null # whether each document starts with the BOS token; null does as the tokenizer does
token_dtype: null # of .bin files: uint16 or uint32; null detects it
split_seed: 0
split_by: null # content; position is the first release's way, which its runs keep
train:
  _target_: harness.data.text.text
  split: train
  path: ${data.path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  text_field: ${data.text_field}
  encoding: ${data.encoding}
  token_dtype: ${data.token_dtype}
  bos: ${data.bos}
  split_seed: ${data.split_seed}
  split_by: ${data.split_by}
val:
  _target_: harness.data.text.text
  split: val
  path: ${data.path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  text_field: ${data.text_field}
  encoding: ${data.encoding}
  token_dtype: ${data.token_dtype}
  bos: ${data.bos}
  split_seed: ${data.split_seed}
  split_by: ${data.split_by}

path: ??? # a file, a folder, a glob pattern, or a list of them
val_path: null
val_fraction: 0.02 # the share that is held out for validation, by a hash of the content, if there is no val_path
tokenizer: ${oc.select:model.name,bytes} # `bytes`, a name on the Hugging Face hub, or a folder
seq_len: 256
text_field: text # the field with the text, in JSON, Parquet or Arrow files
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
bos: null # whether each document starts with the BOS token; null follows the tokenizer
token_dtype: null # the type of the tokens in .bin files: uint16 or uint32; null detects it
split_seed: 0
split_by: null # what decides which samples are held out: their `content` or their `position`; null means content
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

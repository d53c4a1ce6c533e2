path: ??? # a file, a folder or a pattern
val_path: null
val_fraction: 0.02 # the end of the text, if there is no val_path
tokenizer: ${oc.select:model.name,bytes} # bytes, a hub name or a folder
seq_len: 256
text_field: text # of JSON Lines
encoding: null # null detects it
bos: null # whether each document starts with the BOS token; null does as the tokenizer does
token_dtype: null # of .bin files: uint16 or uint32; null detects it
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

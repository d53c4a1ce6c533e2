train_path: null
val_path: null
val_fraction: 0.1 # the share that is held out for validation if there is no val_path
tokenizer: ${oc.select:model.name,null}
max_length: 384 # the most tokens in a window, which holds the question and a part of the context
stride: null # the tokens that two neighbouring windows share; null means a third of a window
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
train:
  _target_: harness.data.squad.squad
  split: train
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  max_length: ${data.max_length}
  stride: ${data.stride}
  encoding: ${data.encoding}
val:
  _target_: harness.data.squad.squad
  split: val
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  max_length: ${data.max_length}
  stride: ${data.stride}
  encoding: ${data.encoding}

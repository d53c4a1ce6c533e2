path: ??? # a file, a folder or a pattern: conversations, or preference pairs for task=dpo
val_path: null
val_fraction: 0.05 # held out if there is no val_path
tokenizer: ${oc.select:model.name,null}
seq_len: 1024 # tokens; longer conversations are cut
pack: false # whether conversations share a row
chat_template: null # a .jinja file in place of the tokenizer's own; none joins prompt and completion as they are
split_turns: false # make each reply a sample, where the template rewrites earlier turns
encoding: null # null detects it
train:
  _target_: harness.data.chat.chat
  split: train
  path: ${data.path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  pack: ${data.pack}
  chat_template: ${data.chat_template}
  split_turns: ${data.split_turns}
  encoding: ${data.encoding}
val:
  _target_: harness.data.chat.chat
  split: val
  path: ${data.path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  seq_len: ${data.seq_len}
  pack: ${data.pack}
  chat_template: ${data.chat_template}
  split_turns: ${data.split_turns}
  encoding: ${data.encoding}

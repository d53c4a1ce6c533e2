path: ??? # a file, folder or glob pattern with conversations, or with preference pairs for task=dpo
val_path: null
val_fraction: 0.05 # the share that is held out for validation if there is no val_path
tokenizer: ${oc.select:model.name,null}
seq_len: null # conversations are cut to this many tokens; null means 1024, but stops the job if a reply would be cut
pack: false # whether to pack several conversations into one sequence
chat_template: null # a .jinja file to replace the tokenizer's template; `none` joins prompt and completion as they are
split_turns: false # whether each reply is a sample of its own, for templates that rewrite earlier turns
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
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

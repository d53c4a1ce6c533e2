train_path: null
val_path: null
val_fraction: 0.1 # the share that is held out for validation if there is no val_path
tokenizer: ${oc.select:model.name,null}
language: null # the transcripts' language, such as en; a multilingual model needs it
audio_column: null # null means audio, file_name, path or audio_filepath
text_column: null # null means text, transcription, sentence or transcript
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
train:
  _target_: harness.data.audio_table.audio_table
  split: train
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  language: ${data.language}
  audio_column: ${data.audio_column}
  text_column: ${data.text_column}
  encoding: ${data.encoding}
val:
  _target_: harness.data.audio_table.audio_table
  split: val
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  language: ${data.language}
  audio_column: ${data.audio_column}
  text_column: ${data.text_column}
  encoding: ${data.encoding}

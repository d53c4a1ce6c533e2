train_path: null
val_path: null
val_fraction: 0.1 # the share that is held out for validation if there is no val_path
tokenizer: ${oc.select:model.name,null}
words_column: null # a field's name, or a CoNLL column counted from 1; null means tokens, words or the first column
tags_column: null # null means ner_tags, tags, labels or the last column
tag_names: null # the names of tags that the files give as numbers
encoding: null # the encoding of files that have no byte-order mark; null means UTF-8
train:
  _target_: harness.data.tagged_text.tagged_text
  split: train
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  words_column: ${data.words_column}
  tags_column: ${data.tags_column}
  tag_names: ${data.tag_names}
  encoding: ${data.encoding}
val:
  _target_: harness.data.tagged_text.tagged_text
  split: val
  train_path: ${data.train_path}
  val_path: ${data.val_path}
  val_fraction: ${data.val_fraction}
  tokenizer: ${data.tokenizer}
  words_column: ${data.words_column}
  tags_column: ${data.tags_column}
  tag_names: ${data.tag_names}
  encoding: ${data.encoding}

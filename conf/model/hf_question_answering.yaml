_target_: harness.models.hf.question_answering
name: ??? # a name on the Hugging Face hub, or a folder
pretrained: true
revision: null # a branch, tag or commit on the hub

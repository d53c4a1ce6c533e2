_target_: harness.tasks.question_answering.QuestionAnswering
max_answer_length: 15 # the most tokens in a predicted answer
no_answer: false # whether a question may have no answer, as in SQuAD 2.0

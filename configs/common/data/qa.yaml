# Rows of a context, a question and its answers, as in SQuAD.
_target_: common.tasks.qa.Qa
path: null  # a file, folder or glob, or a Hub id
tasks: [qa_paragraph]
validation_share: 0.02
chat: false
question_prefix: "Question:"
answer_prefix: "Answer:"

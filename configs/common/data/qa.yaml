# Rows of a context, a question and its answers, as in SQuAD.
_target_: qa
tasks: [qa_paragraph]

# @package _global_
# The keys of `eval`, which both commands share.
run: null  # a finished run, an export, a checkpoint, or a folder of them
out: null  # where results go; null: into the run
device: ${trainer.accelerator}

trainer:  # with several devices, the examples are split across them
  accelerator: auto
  num_nodes: 1

eval:
  tasks: null  # null: the default tasks of the chosen eval=
  lengths: null  # in tokens; null: from the training context
  # The most examples per task; null: all rows, 500 generated examples or 256 sequences.
  samples: null
  batch_size: null  # null: about 32K tokens at once
  data_dir: null  # <dir>/<task>/<split>.jsonl in place of the Hub
  seed: 0  # of generated examples
  controls: false  # also score the controls, which should fail: echo, or for MoNe a wrong memory

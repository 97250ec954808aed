# @package _global_
# The keys of `eval`, which both commands share.
run: null  # a finished run, or an export
out: null  # where results go; null: into the run
device: ${trainer.accelerator}

trainer:  # with several devices, each scores a share of the examples
  accelerator: auto
  num_nodes: 1

eval:
  tasks: null  # null: all of the chosen eval=
  lengths: null  # in tokens; null: from the training context
  samples: null  # take the first so many; null: all rows, 500 needles, or 256 texts
  batch_size: null  # null: about 32K tokens at once
  data_dir: null  # <dir>/<task>/<split>.jsonl in place of the Hub
  seed: 0  # of generated examples
  controls: false  # also score what must fail: an echo, or for MoNe a wrong memory

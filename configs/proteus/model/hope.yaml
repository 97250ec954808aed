# @package _global_
model:
  name: hope
  mixer: attention
  head_dim: 64  # from size=125m up: the smaller sizes set their own heads
  periods: [1, 2, 4]  # optimizer steps between the updates of each MLP of the chain

schedule:
  horizon: ${trainer.max_steps}  # blocks open over training steps, not positions

optimizer:
  _target_: proteus.hope.GatedAdamW

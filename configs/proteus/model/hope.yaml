# @package _global_
model:
  name: hope
  mixer: attention
  rope_theta: 10000.0
  periods: [1, 2, 4]  # optimizer steps between the updates of each MLP of the chain
  decay_locked: false  # true: locked units get weight decay, as in the paper's formula
  restart_bias_correction: true  # Adam's bias correction counts from each block's opening
  mask_forward: false  # true: locked units are left out of the forward pass too

schedule:
  horizon: ${trainer.max_steps}  # blocks open over training steps, not positions

optimizer:
  _target_: proteus.hope.GatedAdamW

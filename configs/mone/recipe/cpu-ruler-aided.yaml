# @package _global_
# `mone train` on RULER's needles with a frozen SmolLM2-135M-Instruct, sized for a CPU.
defaults:
  - calibrated
  - _self_
  - override /backbone: smollm2-135m

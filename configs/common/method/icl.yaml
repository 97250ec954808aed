_target_: common.eval.method.InContext
name: icl

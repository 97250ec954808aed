_target_: copying.Copying

_target_: mqar

"""Training MoNe on the common loop: building the model, calibration and the extra losses."""

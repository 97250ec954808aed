"""One training loop for every model: config -> Lightning -> run folder."""

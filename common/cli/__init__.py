"""The command line that both programs share: verbs, Hydra configs, sweeps and exit statuses."""

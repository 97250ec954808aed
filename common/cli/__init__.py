"""The command line of both programs: subcommands, Hydra configs, sweeps and exit statuses."""

"""A paper as targets: each names its jobs, and turns their results into tables and plots."""

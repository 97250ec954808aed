"""What each verb of the `mone` command does."""

"""What every other part builds on: files, plugins, devices, the block schedule and the loss."""

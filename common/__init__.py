"""Data, training and command-line machinery that knows neither method."""

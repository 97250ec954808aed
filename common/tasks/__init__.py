"""Text examples and their scores, to evaluate and to train on. A task knows no model."""

"""Tasks: seeded examples and their scores. They know a tokenizer, but no model."""

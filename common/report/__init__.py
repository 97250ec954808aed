"""Result rows to tables and plots. Nothing here loads a model."""

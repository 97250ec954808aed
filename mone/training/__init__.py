"""MoNe as the common training loop sees it."""

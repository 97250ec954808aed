"""Evaluation: a method answers a task's examples, and the scores become result rows."""

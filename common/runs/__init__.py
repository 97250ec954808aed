"""What is stored: run folders, checkpoints, results and cards, and how a run resumes."""

"""What is stored: run folders, checkpoints, lineage and results, and how older ones open."""

"""Data, training, evaluation and command-line code shared by Proteus and MoNe."""

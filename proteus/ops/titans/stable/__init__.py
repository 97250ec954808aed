"""The form that `model=titans` trains, whose inner loop cannot diverge."""

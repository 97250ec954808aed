# The fraction of a recurrent memory that is open, by position.
_target_: openings

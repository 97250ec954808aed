"""`init.name=calibrated`: a memory that works before its first step. It is not in the paper.

moments       the statistics of the frozen backbone, which `statistics` keeps in a file
closed_form   the memory's weights from those, set through `layer`
lookback      attention heads below the memory, likewise
calibrate     all of that, as a resumable step of a run
"""

"""`waypost drill`: whether a program, killed and started again, goes on as if it had never stopped.

`verdict` decides which runs to make and what they show. `runs` starts and kills the program under a `subreaper`, and
finds where two runs differ. None of these imports torch. `agent` is the side that runs inside the program; the two
sides talk through `records` in the drill's `folder`.
"""

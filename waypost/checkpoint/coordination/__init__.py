"""How ranks agree, through the process group's store and never through its collectives.

`coordinator` runs rounds of `messages`, and `preemption` makes all ranks save at one step after a signal.
`neighbours` compares shapes without a round.
"""

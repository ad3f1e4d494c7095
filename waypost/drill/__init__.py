"""`waypost drill`: whether a program, killed and started again, goes on as if it had never stopped. It needs no torch.

`drilling` decides which runs to make and what they show. `runs` starts and kills the program by way of a `warden`,
`comparing` finds where two runs part, and `advice` says what to do about it. The program's side is
`drill.agent`, and `universal_format.storage.detour` keeps it from its real root.
"""

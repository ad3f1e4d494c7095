"""The places that a checkpoint can be in besides the root. Nothing here imports torch.

A rank's files of one checkpoint are a `parts.Part`. A node keeps parts on a `shelf`, in memory or on its disk, and
`server` lets other nodes read them. `stripes` and `erasure` decide and compute parity, and `protect` makes it.
`survey` finds what can be completed, and `sources` and `gathered` read it from the cheapest level as one store.
"""

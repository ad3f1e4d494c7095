"""What a save does with tensors on one rank. Nothing here talks to other ranks.

`freeze` keeps their values, on a device with the help of `guard`. `write_plan` says where in the slot each goes,
`staging` copies them there, and `health` looks for NaN.
"""

"""`waypost doctor`: whether this machine and a store are fit for a long run. It imports no torch.

`checks` runs the checks in order, and `findings` has their input and results. `capacity` checks memory and disks.
`store` probes the store in a folder of its own, and compares its speed with a scheduler's grace time.
"""

"""`waypost doctor`: whether this machine and a store are fit for a long run. It imports no torch.

`checks` judges memory, disks and the store. Only `store`, which measures the store for it, writes anything.
"""

"""Storing the tensors that do not change once, in shared files that many checkpoints name.

`stability` guesses which boxes are worth a place in a shared file. At each job `tracker` then compares their contents
with those of the `files`, and copies what differs. A wrong guess costs space and time, and never a wrong value.
"""

"""Every private name of torch that waypost uses, and every patch that it makes to torch.

Each module detects what the installed release offers. Where something is missing it takes a slower path that gives the
same result, or raises an error that names what is missing.
"""

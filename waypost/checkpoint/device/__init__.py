"""All that waypost asks of CUDA and NCCL. No other module names `torch.cuda` or makes a communicator.

On the CPU, the functions that take a device or a tensor do the plain thing, so callers need no branch.
"""

"""`waypost demo`: train a small Llama, kill it during a save, and resume it on more ranks.

`story` runs and compares the jobs, `job` starts and kills their ranks, and `worker` is one rank's training loop, over
`llama` and `text`. Only the ranks import torch. The demo uses nothing but waypost's public names.
"""

from waypost.demo.story import run_demo

__all__ = ["run_demo"]

"""What the fork server does once, so that no worker has to. Nothing here may start a thread or open a connection."""

import gc
import importlib

import torch

for name in (
    "scripts.soaks.jobs.controller",
    "scripts.soaks.jobs.nodes",
    "scripts.soaks.jobs.programs",
    "waypost.elastic.driver.driver",
    "waypost.elastic.driver.lifeline",
    "waypost.elastic.job",
    "waypost.elastic.restart.runner",
    "encodings.idna",
    "numpy.random",
    "pyeclib.ec_iface",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.debug",
    "torch.distributed.tensor.parallel",
):
    importlib.import_module(name)

# The first optimizer imports much of torch.
with torch.random.fork_rng():
    torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()).step()

# A collection would otherwise touch, and so copy, nearly every page that a worker shares with the server.
gc.freeze()

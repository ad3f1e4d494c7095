"""Save to the root given as the argument, and restore, with an installed wheel and only its declared dependencies."""

import sys
from pathlib import Path

import torch

import waypost

package = Path(waypost.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed wheel"
assert (package / "py.typed").exists()


def build():
    model = torch.nn.Linear(4, 2)
    loader = waypost.DataLoader(torch.ones(10, 4), global_batch=4)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "data": loader}


saved, restored = build(), build()
with waypost.Checkpointer(sys.argv[1], saved) as ckpt:
    saved["model"](next(iter(saved["data"]))).sum().backward()
    saved["optimizer"].step()
    ckpt.save(1)
with waypost.Checkpointer(sys.argv[1], restored) as ckpt:
    assert ckpt.restore().step == 1

exactly = {"rtol": 0, "atol": 0}
torch.testing.assert_close(restored["model"].state_dict(), saved["model"].state_dict(), **exactly)
torch.testing.assert_close(*(state["optimizer"].state_dict()["state"] for state in (restored, saved)), **exactly)
assert restored["data"].position == 4
print(f"waypost {waypost.__version__} saved and restored from {package}")

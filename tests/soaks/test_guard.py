"""A short run of the soak of bad steps."""

import torch

from scripts.soaks import guard


def test_a_short_soak(capsys):
    threads = torch.get_num_threads()
    try:
        assert guard.main(["--seed", "0", "--faults", "5", "--steps", "150"]) == 0
    finally:
        torch.set_num_threads(threads)
    assert "5 faults: 5 caught, 5 blamed rightly" in capsys.readouterr().out

"""Makes tests/fixtures/torchtitan: each release's checkpoints of the tiny models, with the logits that it computed.

Run `python -m tests.frameworks.torchtitan_fixtures [RELEASE...]` in the environment of scripts/test-frameworks.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from tests.frameworks.torchtitan_ranks import train_and_save
from tests.ranks import run_ranks
from tests.reshard.torchtitan_cases import COMMITTED

if __name__ == "__main__":
    for release in sys.argv[1:] or COMMITTED:
        with tempfile.TemporaryDirectory() as folder:
            logits = run_ranks(2, train_and_save, release, COMMITTED[release], folder, timeout=280)[0]
            save_file(logits, f"{folder}/logits.safetensors")
            # A flattened optimizer has an archive for each option of each parameter, and those compress well.
            with tarfile.open(Path(__file__).parents[1] / f"fixtures/torchtitan/{release}.tar.xz", "w:xz") as archive:
                archive.add(folder, arcname=release)

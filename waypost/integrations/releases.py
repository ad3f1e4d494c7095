"""The oldest release of each framework that its adapter works with. pyproject.toml's extras say the same."""

import importlib
import re

from waypost.errors import UsageError

OLDEST = {"accelerate": "1.12", "lightning": "2.6", "ray": "2.51", "transformers": "5.3"}


def check_release(package: str) -> None:
    """An extra's range binds only those who install the extra, and a cluster's image may have any release."""
    installed = importlib.import_module(package).__version__
    if _numbers(installed) < _numbers(OLDEST[package]):
        raise UsageError(
            f"{package} {installed} is not supported by waypost's adapter; install {package}>={OLDEST[package]}"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]

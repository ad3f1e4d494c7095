import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import waypost
from waypost.reshard.formats.registry import FORMATS

REPOSITORY = Path(__file__).parents[2]


def test_every_format_loads_and_is_documented():
    docs = (REPOSITORY / "docs" / "convert.md").read_text()
    table = docs.partition("## Formats")[2].partition("\n## ")[0]
    targets = " ".join(row.split("|")[3] for row in table.splitlines() if row.startswith("|"))
    for found in FORMATS:
        assert all(callable(resolve_name(f"waypost.reshard.formats.{name}")) for name in (found.reader, found.writer))
        assert f"`{found.name}`" in targets and f'"{found.name}"' in waypost.convert.__doc__


def test_no_format_is_imported_until_it_is_needed():
    script = (
        "import sys, waypost.cli.conversion, waypost.reshard.api;"
        "print(*sorted(name.split('.')[3] for name in sys.modules if name.startswith('waypost.reshard.formats.')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True)
    assert loaded.split() == ["registry", "source"]

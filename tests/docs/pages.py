"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
}
# What an example has at the size of a real run, and what it is run with.
SMALLER = {
    '"s3://bucket/run"': '"runs/a"',
    '"/scratch/ckpt"': '"scratch"',
    "% 500": "% 2",
    "=500": "=2",
    "steps(1000": "steps(4",
    "% 100 == 99": "== 3",
    "global_batch=64, num_workers=2)  # indexed": "global_batch=64)  # indexed",
    "workers=(2, 8)": "workers=2",
    "workers=(3, 8)": "workers=4",
    "sizes=[2, 4, 8]": "sizes=[2]",
    "wait=600": "wait=0",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def run_example(page, number, names=(), smaller=SMALLER):
    """Run one Python block, given the names that it takes for granted. Returns the names that it ends with."""
    code, names = blocks(page, "python")[number], {"__name__": "__main__", **dict(names)}
    for large, small in smaller.items():
        code = code.replace(large, small)
    exec(compile(code, f"{page}, example {number}", "exec"), names)
    return names

"""What the manual refers to exists: commands and their options, pages, headings, files and modules."""

import re
import shlex
import tomllib

import pytest
import typer.main

from tests.docs.pages import PAGES, ROOT, blocks
from waypost.cli.commands import app

each_page = pytest.mark.parametrize("page", PAGES)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_command_is_understood():
    text = "".join(block for page in PAGES for block in blocks(page, "(?:sh|console)")).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?waypost (.*)", text, re.M)
    assert len(lines) > 20
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)


@each_page
def test_links_lead_somewhere(page):
    links = [link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(PAGES[page]))]
    targets = [(PAGES[page].parent / (file or page), anchor) for file, _, anchor in links]
    assert [(path, at) for path, at in targets if not path.exists() or (at and at not in anchors(path))] == []


@each_page
def test_files_that_are_named_exist(page):
    named = re.findall(r"(?<![\w/])((?:tests|scripts|examples|waypost)/[\w/.-]*\w)", PAGES[page].read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    links = {f"({path.relative_to(ROOT)})" for page, path in PAGES.items() if page != "README.md"}
    assert [link for link in links if link not in prose(PAGES["README.md"])] == []


def test_the_architectures_modules_exist():
    tables = re.findall(
        r"^(\|.*Module of `([\w.]+)`.*\n)\|-.*\n((?:\|.*\n)+)", PAGES["architecture.md"].read_text(), re.M
    )
    assert len(tables) == 3
    for header, package, rows in tables:
        column = header.partition("Module")[0].count("|")
        for name in re.findall(r"`([\w.]+)`", " ".join(row.split("|")[column] for row in rows.splitlines())):
            path = ROOT.joinpath("waypost", *package.split("."), *name.split("."))
            assert path.is_dir() or path.with_suffix(".py").exists(), path


def test_the_architectures_layers_are_those_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = {it["containers"][0]: " ".join(it["layers"][::-1]).split() for it in contracts if "containers" in it}
    table = PAGES["architecture.md"].read_text().partition("lowest first |\n")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", row) for row in table.splitlines()[1:]]
    assert len(rows) == 3
    for package, *names in rows:
        assert names == [name for name in layers[f"waypost.{package}"] if name in names]

"""The public names keep their signatures and are documented. A change on purpose edits tests/public_api.txt."""

import dataclasses
import inspect
import re

import pytest

import waypost
from tests import public_api
from tests.docs.pages import PAGES
from waypost.checkpoint.options import CheckpointerOptions

each_module = pytest.mark.parametrize("module", ["waypost", "waypost.elastic", "waypost.recovery"])


def first_cells(heading):
    """The code in the first column of the tables under this heading of docs/api.md."""
    section = PAGES["api.md"].read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [code for cell in re.findall(r"^\| (.*?) \|", section, re.M) for code in re.findall(r"`(.*?)`", cell)]


@each_module
def test_the_names_and_signatures_are_the_pinned_ones(module):
    assert public_api.signatures(module) == public_api.pinned(module)


@each_module
def test_every_name_has_a_whole_docstring(module):
    assert list(public_api.docstring_faults(module)) == []


def test_the_engines_options_are_the_checkpointers():
    parameters = list(inspect.signature(waypost.Checkpointer).parameters.values())[2:]
    assert {it.name: it.default for it in parameters} == dataclasses.asdict(CheckpointerOptions())


def test_the_api_page_has_every_public_name():
    assert [name for name in waypost.__all__ if not re.search(rf"[`.]{name}\b", PAGES["api.md"].read_text())] == []


@pytest.mark.parametrize(
    ("heading", "owner"),
    [("Checkpointer", waypost.Checkpointer), ("One call at a time", waypost), ("Follower", waypost.Follower)],
)
def test_the_api_pages_calls_have_the_codes_arguments_and_defaults(heading, owner):
    calls = [found.groups() for code in first_cells(heading) if (found := re.fullmatch(r"(\w+)\((.*)\)", code))]
    assert calls
    for call, arguments in calls:
        parameters = inspect.signature(getattr(owner, call)).parameters
        for name, default in re.findall(r"(?<![*\w])(\w+)(?:=([^,]*))?", arguments):
            assert name in parameters, (call, name)
            assert default in ("", repr(parameters[name].default)) or name == "into", (call, name)


def test_the_api_page_has_the_checkpointers_members_and_options():
    listed = {code.partition("(")[0] for code in first_cells("Checkpointer")} - {"with"}
    members = {name for name in vars(waypost.Checkpointer) if name[0] != "_"}
    assert listed == members | {field.name for field in dataclasses.fields(CheckpointerOptions)}


@pytest.mark.parametrize("kind", [waypost.SaveReport, waypost.RestoreReport, waypost.Stats, waypost.PreemptionReport])
def test_the_api_page_has_every_field_of_a_report(kind):
    (row,) = re.findall(rf"^\| `{kind.__name__}` \|(.*)", PAGES["api.md"].read_text(), re.M)
    assert [field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in row] == []

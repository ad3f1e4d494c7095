"""The spec language's examples, as they stand in the manual."""

import runpy
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from tests.docs.pages import ROOT, blocks
from tests.reshard.spec.layouts import assert_equal
from waypost.cli.commands import app
from waypost.reshard.model.options import SpecText
from waypost.reshard.spec import parse_spec


@pytest.mark.parametrize("text", blocks("specs.md", "yaml"), ids=lambda text: text.split("\n")[0])
def test_each_spec_of_the_reference_parses(text):
    assert parse_spec(SpecText("specs.md", text)).rules


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps, spec = blocks("spec-tutorial.md", "yaml"), Path("examples/home_made_layout.yaml")
    assert "".join(steps) == (ROOT / spec).read_text().replace("\n\n", "\n")
    spec.parent.mkdir()
    spec.write_text("".join(steps))
    for line in "".join(blocks("spec-tutorial.md", "sh")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            script = runpy.run_path(ROOT / arguments[0])
            script["main"](*arguments[1:])
        else:
            result = CliRunner().invoke(app, arguments)
            assert result.exit_code == 0, (line, result.output, result.exception)

    whole, unsplit = torch.load("whole.pt"), torch.load("unsplit.pt")
    assert_equal(whole["model"], unsplit["model"])
    torch.testing.assert_close(whole["optimizer"]["state"], unsplit["optimizer"]["state"], rtol=0, atol=0)
    assert whole["optimizer"]["param_groups"] == unsplit["optimizer"]["param_groups"]
    assert whole["config"] == unsplit["config"]
    rank, model = torch.load("tp4pp3/stage1/rank3.pt"), unsplit["model"]
    wanted = torch.cat([model[f"layers.2.{name}.weight"].chunk(4)[3] for name in "qkv"])
    assert torch.equal(rank["model"]["blocks.1.qkv.weight"], wanted)
    assert rank["config"] == unsplit["config"] | {"tp": 4, "pp": 3, "stages": [1, 2, 1]}

    refused = CliRunner().invoke(
        app, ["convert", "whole.pt", "x", "--to", "torch", "--to-spec", str(spec), "--tp", "8"]
    )
    assert refused.exit_code and "8 ranks cannot share" in f"{refused.output}{refused.exception}"

"""What `convert` prints, how it ends, and what it costs as a process."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from tests.cli.calling import failure, invoke, report, rows
from tests.reshard.cases import checkpoint_of, expected_of
from tests.reshard.conversions import fail_at, saved, small_parts, weights

REPOSITORY = Path(__file__).parents[2]
ZERO = checkpoint_of("ds_zero2_bf16")


def command(*arguments, before=""):
    return [sys.executable, "-c", f"{before}\nfrom waypost.cli import main\nmain()", *map(str, arguments)]


def output_of(*arguments, before=""):
    ended = subprocess.run(command(*arguments, before=before), cwd=REPOSITORY, capture_output=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.decode()


def test_the_account_names_what_was_written_and_what_was_not(tmp_path):
    result = invoke("convert", ZERO, tmp_path / "out", "--to", "safetensors", "--only", "model", "--dtype", "fp32")
    shown = rows(result)
    assert result.stderr == "" and shown[0].startswith(f"from {ZERO}") and "ZeRO-2" in shown[0]
    assert "model/blocks.*.up.weight 2 float32 [29, 13] 3.0 kB" in shown
    assert "model/head.weight 1 float32 [53, 13] tied" in shown
    assert any(row.startswith("left behind: optimizer") and row.endswith("--only leaves it out") for row in shown)
    count = sum(name.startswith("model/") for name in expected_of("ds_zero2_bf16"))
    assert sum(int(row.split()[1]) for row in shown if row.startswith("model/")) == count
    assert shown[-1].startswith(f"wrote {count} tensors") and "nothing is left behind" not in shown[-1]


def test_a_dry_run_shows_each_tensors_files(tmp_path):
    arguments = "convert", checkpoint_of("dcp_fsdp2"), tmp_path / "out", "--to", "torch"
    shown = rows(invoke(*arguments, "--dry-run"))
    assert os.listdir(tmp_path) == []
    assert any(row.startswith("model/conv.weight float32 [13, 13, 3]") and "__0_0.distcp" in row for row in shown)
    done = report(*arguments)
    assert f"({(tmp_path / 'out').stat().st_size} bytes)" in shown[-1]
    assert (done["dry_run"], done["files"], done["step"]) == (False, {"out": done["nbytes"]}, 3)
    assert {tensor["name"] for tensor in done["tensors"]} >= expected_of("dcp_fsdp2").keys()


def test_the_account_tells_what_was_carried_on(tmp_path, monkeypatch):
    saved(tmp_path / "source.pt", weights())
    small_parts(monkeypatch)
    fail_at("write_part", tmp_path / "source.pt", tmp_path / "out", skipped=1, to="torch")
    last = rows(invoke("convert", tmp_path / "source.pt", tmp_path / "out", "--to", "torch"))[-1]
    assert last.endswith("an earlier run had written 4.1 kB; nothing is left behind")


def test_exit_statuses(tmp_path):
    start = "convert", ZERO, tmp_path / "out"
    assert "--to" in invoke(*start, status=2).stderr
    for wrong in (["hdf5"], ["zarr", "--set", "heads"], ["zarr", "--spec", "megatorn"], ["zarr", "--timeout", 0]):
        failure(*start, "--to", *wrong, status=2)
    assert "there is no checkpoint" in failure("convert", tmp_path / "none", tmp_path / "out", "--to", "zarr", "--json")
    assert os.listdir(tmp_path) == []
    invoke(*start, "--to", "torch")
    assert "--overwrite" in failure(*start, "--to", "torch")
    assert "Not a directory" in failure("convert", ZERO, tmp_path / "out" / "inner", "--to", "zarr")


@pytest.mark.parametrize("harm", ["missing", "truncated", "pointer"])
@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("ds_zero2_bf16", "*pp_rank_1_*"),
        ("dcp_fsdp2", "__1_0.distcp"),
        ("hf_safetensors_sharded", "model-00002-*"),
        ("megatron_tp_pp_per_rank", "mp_rank_01_001/*.pt"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, case, pattern, harm):
    (path,) = shutil.copytree(checkpoint_of(case), tmp_path / "source").rglob(pattern)
    if harm == "missing":
        path.unlink()
    else:
        pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
        path.write_bytes(pointer if harm == "pointer" else path.read_bytes()[:-100])
    line = failure("convert", tmp_path / "source", tmp_path / "out", "--to", "zarr")
    assert (path.parent.name if "megatron" in case else path.name) in line
    assert "git lfs pull" in line or harm != "pointer"
    assert os.listdir(tmp_path) == ["source"]


def test_names_stay_text(tmp_path):
    name, shown = "[red]:smile:[/x]\x1b]0;title\x07\r\n\x9b\u202e", r"[red]:smile:[/x]\x1b]0;title\x07\r\n\x9b\u202e"
    source, target, env = tmp_path / "a\x1b]0;.pt", tmp_path / "b\x07", {"FORCE_COLOR": "1"}
    torch.save({"model": {name: torch.ones(1), "w": torch.ones(1)}, name: torch.ones(1)}, source)
    convert = "convert", source, target, "--to", "safetensors", "--only", "model", "--overwrite"
    for arguments, status in [
        ((*convert, "--dry-run"), 0),
        (convert, 0),
        (("inspect", source), 0),
        (("diff", source, target), 1),
    ]:
        text, as_json = (invoke(*arguments, *flag, status=status, env=env).output for flag in ([], ["--json"]))
        assert shown in text and json.dumps(name)[1:-1] in as_json
        assert not any(code in text + as_json for code in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_says_what_to_do(tmp_path):
    hold = (
        "import waypost.reshard.execute.run as run; from waypost.runtime.deadlines import pause\n"
        "run.ConversionRun._complete = lambda _: pause(100)\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    arguments = "convert", ZERO, tmp_path / "out", "--to", "zarr"
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command(*arguments, before=hold), cwd=REPOSITORY, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown, finished = b"", b"42.0/42.0 kB"
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                if finished not in shown and finished in shown + chunk:
                    process.send_signal(signal.SIGINT)
                shown += chunk
    assert process.returncode == 130
    assert shown.endswith(b"waypost: interrupted; the same command carries on\r\n")
    done = report(*arguments)
    assert done["resumed_bytes"] == done["nbytes"]


def test_neither_torch_nor_ray_is_imported(tmp_path):
    program = f"""
import sys
from waypost.cli.commands import app
def run(*arguments):
    assert not app([str(argument) for argument in arguments], standalone_mode=False)
zero, llama, out = {str(ZERO)!r}, {str(checkpoint_of("hf_bin_sharded"))!r}, {str(tmp_path)!r}
for to in "sharded zarr safetensors torch dcp deepspeed hf megatron torch_dist".split():
    source = llama if to in ("hf", "megatron", "torch_dist") else zero
    run("convert", source, f"{{out}}/{{to}}", "--to", to)
    run("inspect", f"{{out}}/{{to}}")
    run("diff", source, f"{{out}}/{{to}}", "--only", "model")
sys.exit(" ".join({{"torch", "ray", "transformers"}} & sys.modules.keys()) or 0)
"""
    assert output_of(before=program).count("\nsame: ") == 9


def test_a_checkpoint_four_times_the_budget_fits(tmp_path):
    """One tensor is larger than the budget, is cast, and lies turned in its file."""
    peak = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    budget, big = 48 << 20, torch.arange(24 << 20, dtype=torch.float32).reshape(4096, -1).T
    saved(tmp_path / "large.pt", {"big": big} | {f"w{at}": torch.zeros(6 << 20) for at in range(4)})
    saved(tmp_path / "small.pt", weights())
    assert (tmp_path / "large.pt").stat().st_size >= 4 * budget and big.nbytes > budget

    def peak_bytes(source, to):
        options = "--to", to, "--dtype", "bfloat16", "--memory", budget
        return (
            int(output_of("convert", tmp_path / source, tmp_path / f"{source}.{to}", *options, before=peak).split()[-1])
            << 10
        )

    program = peak_bytes("small.pt", "zarr")
    assert max(peak_bytes("large.pt", to) for to in ("safetensors", "zarr")) - program < budget
    with safe_open(tmp_path / "large.pt.safetensors", "pt") as written:
        assert torch.equal(written.get_tensor("model/big"), big.bfloat16())
    shutil.rmtree(tmp_path)

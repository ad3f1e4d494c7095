"""A short run of the soak of kills, and that its promises can be broken."""

import pytest

from scripts.soaks.kills import Killer
from scripts.soaks.kills.aim import Aim
from scripts.soaks.kills.defects import DEFECTS
from scripts.soaks.saving.job import Life, Setup, describe_restore, live
from scripts.soaks.saving.journal import read_events
from scripts.soaks.saving.promises import BrokenPromiseError, Promises
from scripts.soaks.saving.series import parser_of, play_series
from scripts.soaks.saving.truth import Mark, State
from tests.ranks import run_ranks, start_ranks
from waypost import RestoreReport


@pytest.mark.parametrize(("store", "seed", "kills"), [("disk", 0, 6), ("s3", 1, 3)])
def test_a_short_soak(request, capsys, store, seed, kills):
    if store == "s3":
        request.getfixturevalue("s3_root")
    killer = Killer([request.getfixturevalue("s3_server") if store == "s3" else None])
    options = parser_of("kills", None, kills).parse_args(["--seed", str(seed)])
    assert play_series(f"scripts/soak kills --store {store}", options, killer.play) == 0
    assert f"{kills} faults" in capsys.readouterr().out


def test_a_product_that_acknowledges_before_it_commits_is_caught(tmp_path):
    for defect in DEFECTS.values():
        with defect():  # raises if the product no longer has what it replaces
            pass
    setup = Setup(str(tmp_path / "run"), tmp_path, 12, {"keep": 2, "keep_every": None, "memory": False})
    with start_ranks(
        0, live, setup, Life(1, "a", ["save wait"]), Aim(0, "commit", defect="early-acknowledgement")
    ) as job:
        job.outcomes()
    (promises := Promises(setup)).follow(read_events(setup.journal))
    with pytest.raises(BrokenPromiseError, match="step 1 of life 1 is lost"):
        promises.check_root()


def test_a_close_that_leaves_the_last_snapshot_out_of_the_root_is_caught(tmp_path):
    setup = Setup(str(tmp_path / "run"), tmp_path, 12, {"keep": 2, "keep_every": None, "staging_dir": tmp_path})
    run_ranks(0, live, setup, Life(1, "a", ["save", "snapshot"]), Aim(defect="no-commit-at-close"))
    (promises := Promises(setup)).follow(read_events(setup.journal))
    with pytest.raises(BrokenPromiseError, match="step 2 of life 1 is lost"):
        promises.check_root()


def test_a_lost_save_an_old_step_and_a_wrong_bit_are_noticed(tmp_path):
    setup = Setup(str(tmp_path / "run"), tmp_path, 12, {"keep": 2, "keep_every": None, "memory": False})
    run_ranks(0, live, setup, Life(1, "a", ["save", "save"]), Aim())
    promises, state = Promises(setup), State(setup.rows)
    promises.follow(read_events(setup.journal))
    promises.check_root()

    def restart_at(step):
        promises.check_restore(describe_restore(state, RestoreReport(found=True, step=step, world_size=1)))

    state.move_to(Mark(1, 1))
    with pytest.raises(BrokenPromiseError, match="step 2 of life 1 had reached root"):
        restart_at(1)
    state.move_to(Mark(1, 2))
    restart_at(2)
    state["table"][-1, -1] ^= 1
    with pytest.raises(BrokenPromiseError, match="wrong table"):
        restart_at(2)
    max((tmp_path / "run/log").iterdir()).unlink()
    (max((tmp_path / "run/checkpoints").iterdir()) / "manifest.json").unlink()
    with pytest.raises(BrokenPromiseError, match="of life 1 is lost"):
        promises.check_root()

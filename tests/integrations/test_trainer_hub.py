"""`push_to_hub` uploads what transformers' own Trainer does. The Hub's client is replaced, and sends nothing."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers.trainer
from huggingface_hub.utils import filter_repo_objects

from tests.integrations.frameworks import whole
from tests.integrations.test_transformers_trainer import Tally, build


@pytest.fixture
def commits(monkeypatch):
    """Each upload's message and files."""
    made = []

    def upload_folder(*, folder_path, commit_message, path_in_repo=".", ignore_patterns=None, **_):
        names = (str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file())
        chosen = filter_repo_objects(names, ignore_patterns=[*(ignore_patterns or ()), "staging/*"])
        made.append(
            (commit_message, {str(Path(path_in_repo, it)): Path(folder_path, it).read_bytes() for it in chosen})
        )
        done = Future()
        done.set_result(None)
        return done

    module = transformers.trainer
    client = module.hf_api() if hasattr(module, "hf_api") else module
    monkeypatch.setattr(client, "upload_folder", upload_folder)
    monkeypatch.setattr(client, "create_repo", lambda name, **_: SimpleNamespace(repo_id=f"me/{name}"))
    return made


def pushed(commits, folder, **options):
    trainer = build(folder, max_steps=4, save_steps=2, eval_steps=2, load_best_model_at_end=True, **options)
    trainer.remove_callback(Tally)
    trainer.train()
    trainer.push_to_hub()
    made, commits[:] = commits.copy(), []
    return made, whole(trainer.model)


def weights_in(made):
    """The other files hold paths and times."""
    return [(why, {name: name.endswith(".safetensors") and data for name, data in it.items()}) for why, it in made]


@pytest.mark.parametrize("strategy", ["end", "every_save", "checkpoint", "all_checkpoints", None])
def test_the_hub_gets_the_same_commits_and_never_the_root(tmp_path, commits, strategy):
    options = {"push_to_hub": True, "hub_strategy": strategy} if strategy else {}
    stock, weights = pushed(commits, tmp_path / "stock", stock=True, **options)
    ours, our_weights = pushed(commits, tmp_path / "run", **options)
    assert (weights_in(ours), our_weights) == (weights_in(stock), weights)
    assert (tmp_path / "run/waypost/checkpoints").is_dir() and not (tmp_path / "run/_hub").exists()
    if strategy == "all_checkpoints":
        for name, data in ours[1][1].items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(data)
        resumed = build(tmp_path / "again", stock=True, max_steps=4)
        resumed.remove_callback(Tally)
        assert resumed.train(str(tmp_path / "checkpoint-2")).global_step == 4

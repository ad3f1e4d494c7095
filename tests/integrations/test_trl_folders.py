"""TRL's trainers go on from their stock checkpoint-N folders, and end as the stock ones do, never stopped."""

import pytest

from tests.integrations.stock_runs import copied
from tests.integrations.test_trainer_trl import ENTROPY, GRPO, base, train  # noqa: F401

CASES = {
    "qlora": ("SFT", {"lora": "nf4", "optim": "adamw_8bit"}),
    "dpo": ("DPO", {"lora": True}),
    # The folder has no rollouts, so it is of a step that has used them up.
    "grpo": ("GRPO", GRPO | ENTROPY),
}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_on_from_the_stock_trainers_folder(base, tmp_path, case):  # noqa: F811
    method, options = CASES[case]
    options = options | {"max_steps": 6, "save_steps": 4, "eval_strategy": "no"}
    _, straight = train(base, tmp_path / "stock", method, stock=True, **options)
    began, resumed = train(base, copied(tmp_path / "stock", tmp_path / "run", 4), method, life=1, **options)
    assert (began, resumed["weights"]) == (4, straight["weights"])

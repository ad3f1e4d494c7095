"""The Trainer's skips and rollbacks with LoRA, DeepSpeed and TRL."""

import math

import pytest

import waypost
from tests.integrations import test_trainer_trl as with_trl
from tests.integrations.frameworks import whole
from tests.integrations.sharded_engines import set_up_deepspeed
from tests.integrations.test_trainer_bad_steps import STREAK, events_of, plain_loop, trained, without_the_rows
from tests.integrations.test_trainer_sharded import ITS_OWN, weights_of, with_lora, zero
from tests.integrations.test_trainer_trl import base  # noqa: F401
from tests.integrations.tiny_models import gpt2
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")


def test_adapters_roll_back_over_a_frozen_base(tmp_path):
    options = {"model": lambda: with_lora(gpt2())}
    assert whole(trained(tmp_path, STREAK, **options).model) == plain_loop(tmp_path / "plain", STREAK, **options)[0]


def with_deepspeed(rank, folder):
    set_up_deepspeed()
    for name, options in {"1": zero(1, **ITS_OWN), "3": zero(3, "bf16")}.items():
        events = without_the_rows(folder / name, weights_of, **options)
        assert (events[0], events[-1]) == (("skip", 1), ("rollback", [4, 9]))
    # This one applies an update that is not finite.
    assert without_the_rows(folder / "0", weights_of, [4], **zero(0))[-1] == ("rollback", [4, 5])
    with pytest.raises(waypost.UsageError, match="skip_spikes"):
        trained(folder / "spikes", ours={"guard": waypost.Guard(skip_spikes=True)}, **zero(2))


def test_under_deepspeed(tmp_path):
    run_ranks(2, with_deepspeed, tmp_path, timeout=600)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_grpo_trains_on_the_rollouts_of_each_steps_own_prompts(base, tmp_path, accumulation):  # noqa: F811
    def prompts_by_step(folder, bad, **options):
        options |= with_trl.GRPO | {"gradient_accumulation_steps": accumulation, "eval_strategy": "no"}
        trainer, seen = with_trl.build(base, folder, "GRPO", **options), {}

        def compute_loss(model, inputs, compute=trainer.compute_loss, **keywords):
            seen.setdefault(step := trainer.state.global_step, set()).update(inputs["prompt_ids"][:, 0].tolist())
            return compute(model, inputs, **keywords) * (math.nan if step in bad else 1)

        trainer.compute_loss = compute_loss
        trainer.train()
        return seen

    stock, ours = prompts_by_step(tmp_path / "stock", (), stock=True), prompts_by_step(tmp_path, range(1, 6))
    assert events_of(tmp_path)[-1] == ("rollback", [1, 6])
    # Within a generation of 4 batches the rollouts are shuffled.
    group = range(4, 8) if accumulation == 1 else [6, 7]
    assert ours[6] | ours[7] <= set().union(*(stock[step] for step in group))
    assert accumulation == 1 or ours[6] == stock[6]


def test_the_rising_loss_of_a_healthy_policy_is_no_divergence(base, tmp_path):  # noqa: F811
    # With this type the loss is only the KL term, which begins at 0.
    options = {"loss_type": "grpo", "beta": 0.04, "num_generations": 2, "max_completion_length": 3, "max_steps": 40}
    options |= {"learning_rate": 1e-3, "warmup_steps": 100, "eval_strategy": "no", "save_steps": 100}
    with_trl.build(base, tmp_path, "GRPO", **options).train()
    assert events_of(tmp_path) == []

"""GRPO's repeated prompts, and a shuffled stream of the `datasets` package, at another size."""

import contextlib

import datasets
import pytest

from tests.integrations import test_transformers_resizing as plain
from tests.integrations.resizing import SAMPLES, assert_each_sample_once, on
from tests.integrations.test_trainer_trl import ROWS, base, build  # noqa: F401
from tests.integrations.test_transformers_trainer import Crash, Fault

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")


def generations(model, folder, size, accumulation, stop=None, **options):
    """The prompts of each generation."""
    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation, "eval_strategy": "no"}
    options |= {"num_generations": 2, "num_iterations": 2, "max_completion_length": 2, "max_steps": -1}
    trainer = build(model, folder, "GRPO", callbacks=[fault := Fault(stop, "raise")], num_train_epochs=1, **options)
    found, generate, fault.trainer = [], trainer._generate_and_score_completions, trainer

    def watched(rows):
        found.append(sorted({row["prompt"] for row in rows}))
        return generate(rows)

    trainer._generate_and_score_completions = watched
    with contextlib.suppress(Crash):
        trainer.train()
    return found


def test_grpo_goes_on_with_the_prompts_that_are_left(base, tmp_path):  # noqa: F811
    stock = generations(base, tmp_path / "stock", 4, 1, stock=True)
    assert generations(base, tmp_path / "run", 4, 1, stop=3) == stock[:2]
    # The rollouts were used once of twice, and are of no use in other batches.
    assert generations(base, tmp_path / "run", 2, 2, stop=6) == stock[1:4]
    rest = generations(base, tmp_path / "run", 2, 1)
    assert sorted(prompt for prompts in [*stock[:3], *rest] for prompt in prompts) == sorted(
        it["prompt"] for it in ROWS
    )


def train_on_a_stream(**options):
    rows = datasets.Dataset.from_list([*map(plain.sample, range(SAMPLES))]).to_iterable_dataset(num_shards=5)
    return plain.train(data=rows.shuffle(seed=1, buffer_size=9), max_steps=18, **options)


def test_a_shuffled_stream_goes_on_in_its_order(tmp_path):
    stock = {"root": tmp_path / "stock", "size": 3, "stock": True}
    first = on(2, train_on_a_stream, {"ours": {"root": tmp_path, "size": 3, "stop": 11}, "stock": stock})
    ours = first["ours"] + on(1, train_on_a_stream, {"": {"root": tmp_path, "size": 2, "accumulation": 3}})[""]
    assert ours == first["stock"]
    assert_each_sample_once(ours)

"""Every model type that transformers can build, in both directions. Run it with -s for the list of exceptions."""

import shutil

import pytest

from tests.reshard.model_types import TYPES, check_both_ways, published
from waypost.errors import WaypostError


@pytest.mark.timeout(3600)
def test_nearly_every_type_converts_and_the_rest_are_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Some defaults name a backbone on the hub.
    unbuilt, refused, wrong = {}, {}, {}
    for kind in TYPES:
        try:
            model = published(kind, tmp_path / kind)
        except Exception as error:
            unbuilt[kind] = error
            continue
        try:
            check_both_ways(model, tmp_path / kind)
        except WaypostError as error:
            (refused if type(model).__name__ in str(error) else wrong)[kind] = error
        except AssertionError as error:
            wrong[kind] = error
        shutil.rmtree(tmp_path / kind)

    built = len(TYPES) - len(unbuilt)
    for title, errors in (("not built", unbuilt), ("refused", refused), ("WRONG", wrong)):
        for kind, error in errors.items():
            print(f"{title}: {kind}: {' '.join(str(error).split())[:160]}")
    print(f"{len(TYPES)} types, {built} built, {built - len(refused) - len(wrong)} passed, {len(refused)} refused")
    assert not wrong
    assert len(refused) <= 0.05 * built
    assert built >= 0.9 * len(TYPES)

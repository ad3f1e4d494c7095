"""As tests/test_public_api.py, for the adapters."""

import pytest

from tests import public_api

each_adapter = pytest.mark.parametrize(
    "adapter", ["accelerate", "dcp", "lightning", "pretrained", "ray_train", "transformers"]
)


@each_adapter
def test_the_names_and_signatures_are_the_pinned_ones(adapter):
    module = f"waypost.integrations.{adapter}"
    assert public_api.signatures(module) == public_api.pinned(module)


@each_adapter
def test_every_name_has_a_whole_docstring(adapter):
    assert list(public_api.docstring_faults(f"waypost.integrations.{adapter}")) == []

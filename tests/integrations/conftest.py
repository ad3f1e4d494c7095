import pytest


@pytest.fixture
def preloaded_frameworks(monkeypatch):
    """Have the ranks' fork server import the frameworks, unless it has started. That saves each rank seconds."""
    modules = "accelerate lightning transformers.trainer transformers.models.gpt2.modeling_gpt2"
    monkeypatch.setenv("WAYPOST_TEST_PRELOAD", modules)

import os

import pytest

from waypost.runtime.patching import environment, replaced


class Base:
    @staticmethod
    def answer():
        return 1


class Slotted:
    __slots__ = ("value",)


def test_an_inherited_attribute_is_inherited_again():
    instance = Base()
    with replaced(instance, "answer", lambda: 2):
        assert instance.answer() == 2
    assert vars(instance) == {}


def test_a_static_method_is_restored_as_one_after_an_error():
    with pytest.raises(KeyError), replaced(Base, "answer", None):
        raise KeyError
    assert Base().answer() == 1


def test_a_slot_is_restored():
    instance = Slotted()
    instance.value = 1
    with replaced(instance, "value", 2):
        assert instance.value == 2
    assert instance.value == 1


def test_a_missing_attribute_is_only_created_on_request():
    with pytest.raises(AttributeError), replaced(Base, "missing", 1):
        pass
    with replaced(Base, "missing", 1, create=True):
        assert Base.missing == 1
    assert not hasattr(Base, "missing")


def test_environment_variables_are_restored(monkeypatch):
    monkeypatch.setenv("WAYPOST_TEST_SET", "before")
    with environment({"WAYPOST_TEST_SET": "a", "WAYPOST_TEST_UNSET": "b"}):
        assert (os.environ["WAYPOST_TEST_SET"], os.environ["WAYPOST_TEST_UNSET"]) == ("a", "b")
    assert os.environ["WAYPOST_TEST_SET"] == "before"
    assert "WAYPOST_TEST_UNSET" not in os.environ

"""The values of a spec's parameters: what the user sets, then the checkpoint's own config, then the defaults."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from waypost.errors import MismatchError, SpecError, UnsupportedError
from waypost.reshard.model.contents import Contents
from waypost.reshard.spec.schema import IfKnown, Rule, Spec
from waypost.reshard.spec.syntax import Expression


class MissingParameterError(SpecError):
    """Neither the checkpoint nor the user gives a parameter that is needed."""


class ParameterValues:
    def __init__(self, spec: Spec, config: Mapping[str, Any], settings: Mapping[str, Any], *, writing: bool) -> None:
        self._spec = spec
        self._given: dict[str, Any] = {}
        for name, parameter in spec.parameters.items():
            keys = () if writing and parameter.layout else parameter.keys
            found = next((one for one in (_lookup(config, key) for key in keys) if one is not None), None)
            if (value := settings.get(name, found)) is not None:
                self._given[name] = value
            if parameter.fixed and found is not None and found != value:
                raise MismatchError(
                    f"{parameter.where}: {name} is set to {str(value)[:40]}, and by the checkpoint it is "
                    f"{str(found)[:40]}; leave the setting out"
                )
        self._defaults: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        # How many defaults are being worked out. An error within one is never shown, so it need not be explained.
        self._depth = 0

    def __getitem__(self, name: str) -> Any:
        if (value := self._value(name)) is None:
            parameter = self._spec.parameters[name]
            about = f" ({parameter.about})" if parameter.about else ""
            explained = [other for other, one in self._spec.parameters.items() if one.about and not one.layout]
            others = [] if self._depth else [other for other in explained if not self.knows(other) and other != name]
            raise MissingParameterError(
                f"{parameter.where}: the checkpoint does not say what {name}{about} is; give --set {name}=VALUE"
                + (f". It does not give {', '.join(others)} either" if others else "")
            )
        self._used[name] = value
        return value

    def knows(self, name: str) -> bool:
        return self._value(name) is not None

    def given(self, name: str) -> Any:
        """The value from the user or the checkpoint; None if there is only a default."""
        return self._given.get(name)

    def assign(self, name: str, value: Any) -> None:
        """Set a value that the files themselves show, such as the number of ranks."""
        self._given[name] = self._used[name] = value
        self._defaults.clear()

    def active_rules(self) -> list[Rule]:
        return [rule for rule in self._spec.rules if rule.when is None or rule.when.value(self, as_bool=True)]

    def require(self) -> None:
        for that, otherwise in self._spec.requirements:
            if not that.value(self, as_bool=True):
                found = {name: self._value(name) for name in that.names}
                facts = ", ".join(f"{name} is {str(value)[:40]}" for name, value in found.items() if value is not None)
                raise UnsupportedError(f"{that.where}: {otherwise}" + (f" ({facts})" if facts else ""))

    def record_in(self, contents: Contents, side: str) -> None:
        """Give `contents` the spec's config for `side` ("stored" or "whole"), and note each assumed value."""
        spec = self._spec
        contents.parameters.update(spec.parameters)
        contents.config_error = None
        try:
            if side in spec.config:
                contents.generated_config = self._config(spec.config[side])
        except MissingParameterError as error:
            contents.generated_config, contents.config_error = {}, str(error)
        if side == "stored" and spec.files is not None:  # so that reading it back needs no --set
            own = contents.generated_config if side in spec.config else {}
            contents.generated_config = self.recorded(spec.parameters) | own
        contents.config = contents.config | contents.generated_config
        for name, value in self._used.items():
            if spec.parameters[name].assumed and name not in self._given:
                contents.note(f"the checkpoint does not give {name}, so it is taken as {value!r}; --set changes that")

    def recorded(self, names: Iterable[str]) -> dict[str, Any]:
        """A config that gives these parameters their values. Assumed values are left out, so they stay assumptions."""
        wanted = {name: self._spec.parameters[name] for name in names}
        sure = (name for name, found in wanted.items() if name in self._given or found.layout or not found.assumed)
        return {wanted[name].keys[0]: value for name in sure if (value := self._value(name)) is not None}

    def known_config(self, side: str) -> dict[str, Any]:
        """The config for `side`, without the keys whose values are unknown."""
        config: dict[str, Any] = {}
        for key, value in self._spec.config[side].items():
            with suppress(MissingParameterError):
                config |= self._config({key: value})
        return config

    def _config(self, template: Mapping[str, Any]) -> dict[str, Any]:
        config = {}
        for key, value in template.items():
            if isinstance(value, IfKnown):
                with suppress(MissingParameterError):
                    config[key] = value.expression.value(self)
            elif isinstance(value, Expression):
                config[key] = value.value(self)
            else:
                config[key] = self._config(value) if isinstance(value, dict) else value
        return config

    def _value(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        if name not in self._defaults:
            default = self._spec.parameters[name].default
            self._depth += 1
            try:
                self._defaults[name] = default.value(self) if default else None
            except MissingParameterError:
                self._defaults[name] = None
            finally:
                self._depth -= 1
        return self._defaults[name]


def _lookup(config: Any, key: str) -> Any:
    if isinstance(config, Mapping) and key in config:
        return config[key]
    for part in key.split("."):
        config = config if isinstance(config, Mapping) else getattr(config, "__dict__", None)
        config = config.get(part) if isinstance(config, Mapping) else None
    return config

"""What a fit has frozen, unfrozen or added to its optimizers since it began, as `BaseFinetuning` does.

Hooks at the start of an epoch make such changes. They do not run again on a resume, and no `state_dict` has them.
"""

from collections.abc import Iterator
from typing import Any

from waypost.integrations.lightning.strategies import plain_name


class Unfreezing:
    def __init__(self, module: Any, optimizers: list[Any]) -> None:
        self._module, self._optimizers = module, optimizers
        self._first_groups = [len(optimizer.param_groups) for optimizer in optimizers]
        self._first_flags = {(name, flag): getattr(owner, flag) for name, flag, owner in self._flags()}

    def state(self) -> dict[str, Any]:
        flags = ((name, flag, getattr(owner, flag)) for name, flag, owner in self._flags())
        changed = [[name, flag, now] for name, flag, now in flags if self._first_flags.get((name, flag), now) != now]
        added = self._added_groups()
        names = {id(it): plain_name(name) for name, it in self._module.named_parameters()} if any(added) else {}
        groups = [[[names.get(id(it)) for it in group["params"]] for group in groups] for groups in added]
        return {"flags": changed, "groups": groups}

    def add_groups(self, saved: dict[str, Any]) -> None:
        """Give the optimizers the groups that they had gained, and no others. A restore then fills in their options."""
        for optimizer, count in zip(self._optimizers, self._first_groups, strict=True):
            del optimizer.param_groups[count:]
        parameters = {plain_name(name): it for name, it in self._module.named_parameters()}
        for optimizer, groups in zip(self._optimizers, saved.get("groups", ()), strict=False):
            for names in groups:
                trained = {id(it) for group in optimizer.param_groups for it in group["params"]}
                # A group that does not fit is left out, and the restore says what differs.
                if all(name in parameters and id(parameters[name]) not in trained for name in names):
                    is_named = "param_names" in optimizer.param_groups[0]
                    members = [(name, parameters[name]) if is_named else parameters[name] for name in names]
                    optimizer.add_param_group({"params": members})

    def set_flags(self, saved: dict[str, Any]) -> None:
        changed = {(name, flag): value for name, flag, value in saved.get("flags", ())}
        for name, flag, owner in self._flags():
            if (name, flag) in changed:
                setattr(owner, flag, changed[name, flag])

    def reset_flags(self) -> None:
        """Put back the flags that the fit began with, for a restore in the process that has changed them."""
        self.set_flags({"flags": [[*key, value] for key, value in self._first_flags.items()]})

    def unfreeze_added_groups(self) -> None:
        """For a .ckpt, which has the groups and no flags: what was added to an optimizer is meant to be trained."""
        added = {id(it) for groups in self._added_groups() for group in groups for it in group["params"]}
        for module in self._module.modules():
            for parameter in module.parameters(recurse=False):
                if id(parameter) in added:
                    parameter.requires_grad = True
                    if getattr(module, "running_mean", None) is not None:
                        module.track_running_stats = True

    def _added_groups(self) -> list[list[dict[str, Any]]]:
        return [it.param_groups[count:] for it, count in zip(self._optimizers, self._first_groups, strict=True)]

    def _flags(self) -> Iterator[tuple[str, str, Any]]:
        for name, module in self._module.named_modules():
            name = plain_name(name)
            yield name, "training", module
            if "track_running_stats" in vars(module):
                yield name, "track_running_stats", module
            for key, parameter in module.named_parameters(name, recurse=False):
                yield key, "requires_grad", parameter

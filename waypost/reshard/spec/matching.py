"""Finds the rule that matches each name, and reports names and rules that are left over."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from waypost.errors import MismatchError, did_you_mean, some_of
from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.patterns import Captures, Pattern
from waypost.reshard.spec.schema import Rule, Spec


class Match(NamedTuple):
    rule: Rule
    # The index of the pattern that matched, in the rule's `stored` or `whole`.
    which: int
    captures: Captures


def side_of(rule: Rule, stored: bool) -> list[Pattern]:
    return rule.stored if stored else rule.whole


def find_rule(rules: Iterable[Rule], name: str, stored: bool) -> Match | None:
    for rule in rules:
        for which, pattern in enumerate(side_of(rule, stored)):
            if (captures := pattern.match(name)) is not None:
                return Match(rule, which, captures)
    return None


def active_rules(spec: Spec, values: ParameterValues) -> list[Rule]:
    return [rule for rule in spec.rules if rule.when is None or rule.when.value(values, as_bool=True)]


def unmatched(spec: Spec, names: Sequence[str], url: str, stored: bool) -> MismatchError:
    patterns = [pattern.text for rule in spec.rules for pattern in side_of(rule, stored)]
    if inactive := find_rule(spec.rules, names[0], stored):
        hint = f"; the rule at {inactive.rule.where} would, if `{inactive.rule.when and inactive.rule.when.text}` held"
    else:
        hint = did_you_mean(names[0], patterns).replace("did you mean", "was it meant for")
    return MismatchError(
        f"no rule of {spec.where} matches {some_of(dict.fromkeys(names), 4)} in {url}"
        + (hint or "; add a rule, or one with `drop: true`")
    )


def check_all_used(rules: Iterable[Rule], used: Collection[Rule], url: str, stored: bool) -> None:
    """Raise if a required rule matched nothing. A checkpoint with a lost stage must not pass as a smaller model."""
    # A rule may be the fallback for an earlier one with `when`, and is then rightly unused.
    taken = {pattern.text for rule in used if rule.when for pattern in side_of(rule, stored)}
    for rule in rules:
        if rule.flat and not stored and rule not in used and not rule.optional:
            raise MismatchError(f"{rule.where}: {url} has none of the tensors of {rule.stored[0].text}, which is a gap")
        if rule not in used and not rule.optional and (side := side_of(rule, stored)) and side[0].text not in taken:
            raise MismatchError(
                f"{rule.where}: {url} has nothing named like {side[0].text}, which leaves a gap; if it need not, "
                "give the rule `optional: true`"
            )

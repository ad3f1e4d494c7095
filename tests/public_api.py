"""The public names as they are in the code: their signatures, to compare with the pinned ones, and their docstrings."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from dataclasses import is_dataclass
from pathlib import Path

PINNED = Path(__file__).with_suffix(".txt")
# waypost makes these, so their constructors are not public.
MADE_BY_WAYPOST = {"Checkpoint", "SaveHandle", "Job", "Step", "Pipeline", "Writer"}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("waypost.")


def is_function_of_ours(thing):
    return inspect.isfunction(thing) and is_ours(thing)


def public_things(module_name):
    """Each name of the module, and each public member that waypost gives its classes."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        yield f"{module_name}.{name}", (thing := getattr(module, name))
        if inspect.isclass(thing):
            members = {}
            for kind in filter(is_ours, reversed(thing.__mro__)):
                members |= vars(kind)
            for key, member in sorted(members.items()):
                member = getattr(member, "__func__", member)
                if key[0] != "_" and (isinstance(member, property) or inspect.isfunction(member)):
                    yield f"{module_name}.{name}.{key}", member


def is_error(thing):
    return inspect.isclass(thing) and issubclass(thing, BaseException)


def signature_of(thing):
    if not callable(thing) or is_error(thing) or getattr(thing, "__name__", "") in MADE_BY_WAYPOST:
        return None
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature([it.replace(annotation=it.empty) for it in parameters if it.name not in ("self", "cls")])


def signatures(module_name):
    lines = []
    for name, thing in public_things(module_name):
        if is_error(thing):
            lines.append(f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}")
        else:
            lines.append(f"{name}{signature_of(thing) or ''}")
    return lines


def pinned(module_name):
    sections = PINNED.read_text().split("\n\n")
    return next(section for section in sections if section.startswith(f"# {module_name}\n")).splitlines()[1:]


def sections_of(thing):
    parts = re.split(r"^(\w+):\n", inspect.getdoc(thing) or "", flags=re.M)
    return {"Summary": parts[0].strip(), **dict(zip(parts[1::2], map(textwrap.dedent, parts[2::2]), strict=True))}


def docstring_faults(module_name):
    for name, thing in public_things(module_name):
        *owner, key = name.removeprefix(f"{module_name}.").split(".")
        bases = getattr(sys.modules[module_name], owner[0]).__mro__ if owner else ()
        # Another framework documents the methods that it calls on an adapter.
        is_override = any(hasattr(base, key) for base in bases if not is_ours(base))
        if is_override or not (callable(thing) or isinstance(thing, property)):
            continue
        sections, is_member = sections_of(thing), bool(owner)
        if not sections["Summary"]:
            yield f"{name} has no docstring"
        text = sections.get("Args", "") + "\n" + sections.get("Attributes", "") * (not is_member)
        described = set(re.findall(r"^\**(\w+):", text, re.M))
        taken = set(signature.parameters) if (signature := signature_of(thing)) else set()
        if missing := taken - described:
            yield f"{name} does not describe {sorted(missing)}"
        if stale := set(re.findall(r"^\**(\w+):", sections.get("Args", ""), re.M)) - taken:
            yield f"{name} does not take {sorted(stale)}"
        returns = inspect.isfunction(thing) and thing.__annotations__.get("return") not in (None, "None")
        if returns and not {"Returns", "Yields"} & sections.keys():
            yield f"{name} does not say what it returns"
        # An error in the code that is not in the docstring. Those of the functions that it calls are not found.
        code = thing.__init__ if inspect.isclass(thing) and signature and not is_dataclass(thing) else thing
        raised = re.findall(r"raise (\w+Error)\(", inspect.getsource(code)) if is_function_of_ours(code) else []
        if unlisted := {error for error in raised if error not in sections.get("Raises", "")}:
            yield f"{name} does not say that it raises {sorted(unlisted)}"
        # The one example of catching an error is WaypostError's.
        if not (is_member or is_error(thing)) and "Example" not in sections:
            yield f"{name} has no example"
        ast.parse(sections.get("Example", ""), name)

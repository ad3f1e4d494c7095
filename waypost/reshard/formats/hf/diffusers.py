"""What a class of diffusers keeps in float32. It is read from the installed source, since an import needs torch."""

import ast
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def modules_in_float32(name: str) -> list[str] | None:
    """The `_keep_in_fp32_modules` of the model class `name`, or None if no installed diffusers shows it."""
    with suppress(ValueError, OSError, SyntaxError):
        spec = find_spec("diffusers")
        for top in (spec and spec.submodule_search_locations) or ():
            return _listed(name, [path.read_text("utf-8") for path in sorted(Path(top, "models").rglob("*.py"))])
    return None


def _listed(name: str, sources: list[str]) -> list[str] | None:
    nodes = (node for text in sources if f"class {name}(" in text for node in ast.parse(text).body)
    found = next((node for node in nodes if isinstance(node, ast.ClassDef) and node.name == name), None)
    if found is None:
        return None
    for line in found.body:
        if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "_keep_in_fp32_modules":
            return list(ast.literal_eval(line.value) or ())
    parents = (_listed(ast.unparse(parent), sources) for parent in found.bases)
    return next(filter(None, parents), [])

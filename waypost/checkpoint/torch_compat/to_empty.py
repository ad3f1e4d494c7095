"""Patches `Module.to_empty` to tell `emptied` of each call. `import waypost` imports this, so it imports no torch."""

import sys
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


def _patch(torch: Any) -> None:
    to_empty = torch.nn.Module.to_empty

    @wraps(to_empty)
    def noting(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = to_empty(self, *arguments, **keywords)
        # Not imported sooner, since one of the modules that it needs may be the one that is importing torch.
        import_module("waypost.checkpoint.torch_compat.emptied").note(self, recurse=keywords.get("recurse", True))
        return result

    torch.nn.Module.to_empty = noting


class _TorchFinder:
    """Finds torch as the other finders do, and patches it once it has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        later = (it for it in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(it, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # Other kinds of loader serve many modules each.
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


if "torch" not in sys.modules:
    sys.meta_path.insert(0, _TorchFinder())
elif hasattr(sys.modules["torch"], "nn"):
    _patch(sys.modules["torch"])

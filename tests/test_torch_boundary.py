"""Only `torch_compat` uses torch's private names or patches torch, and only `device` calls CUDA or names NCCL."""

import ast
from functools import cache
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[1] / "waypost"
COMPAT, DEVICE = "checkpoint/torch_compat/", "checkpoint/device/"
# These import no torch. The names in their strings are those in the pickles that they read and write.
FILE_FORMATS = ("reshard/", "universal_format/")
# These lean on the private names of another framework.
ADAPTERS = (
    "architectures/",
    "integrations/",
    "elastic/driver/ray_",
    "runtime/ray_connection.py",
    "elastic/restart/rank_globals.py",
    "data/replay.py",
    "data/streams/huggingface.py",
)
# Another framework's private name that one of torch's classes has too.
NAMESAKES = {("integrations/lightning/position.py", "_iterator")}
STANDARD_LIBRARY = {
    *("_asdict", "_fields", "_replace", "_current_frames", "_getframe", "_exit", "_register_atexit", "_run_exitfuncs"),
    *("_popen", "_start_method", "_target"),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def sources():
    return {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


@cache
def torch_names():
    module = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(module.parameters())
    owners = torch, module.weight, module, optimizer, torch.utils.data.DataLoader([0]), torch.amp.GradScaler("cpu")
    return {name for owner in owners for name in dir(owner) if is_private(name)} | {"_local_tensor", "_spec"}


def defined_in(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and dotted(node.value) == "self":
                names.add(node.attr)
    return names


@cache
def our_names():
    return set().union(*(defined_in(tree) for path, tree in sources().items() if not path.startswith(COMPAT)))


def dotted(node):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def imports_of(tree):
    """Each imported name, with its line and the path that it stands for."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            yield alias.asname or alias.name, node.lineno, path


def uses_of_torch(tree):
    """The full path of all that is reached from an import of torch, with its line and whether it is replaced."""
    imported = {name: (line, path) for name, line, path in imports_of(tree) if path.split(".")[0] == "torch"}
    yield from ((line, path, False) for line, path in imported.values())
    roots = {"torch": "torch"} | {name: path for name, (_, path) in imported.items()}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            target, is_replaced = node, not isinstance(node.ctx, ast.Load)
        elif isinstance(node, ast.Call) and node.args and dotted(node.func) in ("setattr", "delattr", "patch.object"):
            target, is_replaced = node.args[0], True
        else:
            continue
        root, dot, rest = dotted(target).partition(".")
        if root in roots:
            yield node.lineno, roots[root] + dot + rest, is_replaced


def attributes_of_others(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and dotted(node.value) not in ("self", "cls"):
            yield node.lineno, node.attr
        elif isinstance(node, ast.Call) and dotted(node.func) in ("getattr", "hasattr", "setattr", "patch.object"):
            yield from ((node.lineno, name.value) for name in node.args[1:2] if isinstance(name, ast.Constant))


def private_uses(path, tree):
    for line, name, is_replaced in uses_of_torch(tree):
        if is_replaced or any(map(is_private, name.split("."))):
            yield line, name
    local = defined_in(tree)
    for line, name in attributes_of_others(tree):
        if is_private(name) and name not in STANDARD_LIBRARY | local and not name.startswith("_waypost"):
            is_foreign = name not in our_names() and not path.startswith(ADAPTERS)
            if is_foreign or (name in torch_names() and (path, name) not in NAMESAKES):
                yield line, name
    for node in ast.walk(tree):
        text = node.value if isinstance(node, ast.Constant) else None
        if isinstance(text, str) and text.startswith("torch.") and "._" in text:
            yield node.lineno, text


def device_uses(tree):
    for line, name, _ in uses_of_torch(tree):
        if name.split(".")[:2] == ["torch", "cuda"] or "ProcessGroupNCCL" in name:
            yield line, name
    yield from ((line, name) for line, name in attributes_of_others(tree) if name.startswith("ProcessGroupNCCL"))


def test_private_names_and_patches_stay_in_torch_compat():
    others = {path: tree for path, tree in sources().items() if not path.startswith((COMPAT, *FILE_FORMATS))}
    found = [f"{path}:{line} {name}" for path, tree in others.items() for line, name in private_uses(path, tree)]
    assert not found, "\n".join(found)


def test_cuda_and_nccl_stay_in_the_device_layer():
    others = {path: tree for path, tree in sources().items() if not path.startswith(DEVICE)}
    found = [f"{path}:{line} {name}" for path, tree in others.items() for line, name in device_uses(tree)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch._foreach_zero_([])",
        "from torch.utils._pytree import tree_map",
        "from torch.optim.optimizer import _global_optimizer_pre_hooks",
        "tensor._version",
        "getattr(state, '_fsdp_param_groups', ())",
        "import torch.distributed as dist; dist.new_group = None",
        "from torch import Tensor; setattr(Tensor, name, None)",
        "sys.modules['torch.distributed.tensor._random']",
    ],
)
def test_a_private_use_is_noticed(code):
    assert list(private_uses("elastic/new.py", ast.parse(code)))


@pytest.mark.parametrize("code", ["import torch; torch.cuda.init()", "from torch import cuda", "c10d.ProcessGroupNCCL"])
def test_a_use_of_the_device_is_noticed(code):
    assert list(device_uses(ast.parse(code)))

"""No file of the package uses what another keeps private. What they need of each other is in their interfaces."""

import ast

from tests.test_torch_boundary import COMPAT, defined_in, dotted, is_private, sources

# Private names of the frameworks that the adapters use, and that a class of waypost happens to have too.
NAMESAKES = {
    *("_ckpt_path", "_computed", "_iterator", "_optimizers", "_results", "_schedulers"),
    *("_logs", "_push_from_checkpoint", "_step", "_total_loss_scalar"),
    *("_distributed", "_initialized", "_state_dict"),
}
ADAPTERS = ("integrations/", "data/streams/huggingface.py")


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and dotted(node.value) not in ("self", "os"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("waypost"):
            yield from (name.name for name in node.names if is_private(name.name))


def trespasses(trees):
    defined = {path: defined_in(tree) for path, tree in trees.items()}
    ours = set().union(*defined.values())
    return [(path, name) for path, tree in trees.items() for name in private_uses(tree) if name in ours - defined[path]]


def test_no_file_uses_anothers_private_names():
    found = [(path, name) for path, name in trespasses(sources()) if not path.startswith(COMPAT)]
    assert [(path, name) for path, name in found if not (path.startswith(ADAPTERS) and name in NAMESAKES)] == []


def test_a_use_from_another_file_is_found():
    owner = "class Engine:\n    def close(self, other):\n        self._session = other._session"
    trees = {"a.py": ast.parse(owner), "b.py": ast.parse("engine._session.close(); trainer._signal_connector")}
    assert trespasses(trees) == [("b.py", "_session")]

"""A checkpoint's entries as the tree that their paths describe."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from waypost.universal_format.manifest import Entry, Key, Path


class Node(Struct):
    path: Path
    # None for a module, an optimizer, or another level that exists only through its children.
    entry: Entry | None = None
    children: dict[Key, "Node"] = {}

    def find(self, path: Path) -> "Node | None":
        node = self
        for key in path:
            if key not in node.children:
                return None
            node = node.children[key]
        return node

    def entries(self) -> Iterator[Entry]:
        if self.entry is not None:
            yield self.entry
        for child in self.children.values():
            yield from child.entries()


def tree_of(entries: Iterable[Entry]) -> Node:
    root = Node(())
    for entry in entries:
        node = root
        for key in entry.path:
            if key not in node.children:
                node.children[key] = Node((*node.path, key))
            node = node.children[key]
        node.entry = entry
    return root

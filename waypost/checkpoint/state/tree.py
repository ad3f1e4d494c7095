"""A checkpoint's flat list of entries, nested again into the tree that their paths describe."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from waypost.universal_format.manifest import Entry, Key, Path


class EntryNode(Struct):
    """One key of the saved state, with all that was saved under it."""

    path: Path
    # None for a module, an optimizer, or another level that exists only through its children.
    entry: Entry | None = None
    children: dict[Key, "EntryNode"] = {}

    def find(self, path: Path) -> "EntryNode | None":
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
            if child.children:
                yield from child.entries()
            elif child.entry is not None:
                yield child.entry


def tree_of(entries: Iterable[Entry]) -> EntryNode:
    root = EntryNode(())
    for entry in entries:
        node = root
        for key in entry.path:
            if (child := node.children.get(key)) is None:
                child = node.children[key] = EntryNode((*node.path, key))
            node = child
        node.entry = entry
    return root

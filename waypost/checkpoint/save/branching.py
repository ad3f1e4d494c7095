"""Telling whether a writer that restored nothing continues the root's run, as repeated calls of `waypost.save` do."""

from collections.abc import Mapping
from contextlib import suppress

from waypost.checkpoint.state.start import differences
from waypost.errors import CorruptError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.reader import read_manifest
from waypost.universal_format.run_log import Committed, Run
from waypost.universal_format.storage import Storage


def goes_back(run: Run, step: int | None, *, may_repeat: bool) -> bool:
    """Whether a first checkpoint of `step` cannot follow what the root holds. `may_repeat` allows the same step."""
    if (head := _head_of(run)) is None:
        # An earlier writer that committed nothing may have left snapshots, which this one has not restored.
        return run.record is not None
    return step is not None and head.step is not None and step < head.step + (not may_repeat)


def is_other_setup(run: Run, root: Storage, shapes: Mapping[str, Shape], options: Mapping[str, str]) -> bool:
    """Whether most tensors differ in name or shape from the root's newest, or its run began with other `options`."""
    with suppress(CorruptError):
        if (head := _head_of(run)) is not None:
            manifest = read_manifest(root, head.path, head.manifest).manifest
            theirs = {(entry.name, entry.shape) for entry in manifest.entries if isinstance(entry, TensorEntry)}
            is_other_model = 2 * len(theirs & shapes.items()) < min(len(theirs), len(shapes))
            began = manifest.lineage.start
            return is_other_model or (began is not None and bool(differences(began.options, options)))
    return False


def _head_of(run: Run) -> Committed | None:
    return max(reversed(run.current), key=lambda found: found.healthy and not found.damaged, default=None)

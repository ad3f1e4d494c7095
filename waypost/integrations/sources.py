"""What a step or a path that the user asks to resume from means: a rollback, another root, or another format."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.levels.node_store import root_digest
from waypost.checkpoint.one_shot import load
from waypost.checkpoint.reports import RestoreReport
from waypost.errors import NotFoundError, UsageError
from waypost.reshard.files.folder import Folder, is_file
from waypost.universal_format.log_records import CHECKPOINTS
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.run_listing import locate, read_run
from waypost.universal_format.storage import Storage, Url, open_storage

# None resumes a run with the same arguments, True any run, and False none. A step or a path names the checkpoint.
Resume = bool | int | Url | None


class Kind(Enum):
    NEWEST = auto()  # the run's own root
    ROLLBACK = auto()  # a step of the run's own root
    OTHER_RUN = auto()  # a checkpoint of waypost's that the run in this root does not lead back to
    FOREIGN = auto()  # not waypost's, or not there at all


class Source(NamedTuple):
    kind: Kind
    # For messages, and to recognise the same request at a later start.
    name: str
    step: int | None = None


def check_is_root(engine: Engine, option: str) -> None:
    """Collective. Refuse one checkpoint's folder as a root, which could be restored from but never saved to."""

    def check() -> None:
        if engine.storage.exists(MANIFEST_FILE):
            raise UsageError(
                f"{engine.url} is the folder of one checkpoint, and cannot be the root that a run saves to. "
                f"Name the root above `{CHECKPOINTS}` or a new one, and pass this folder as {option}="
            )

    engine.decide_on_rank_zero("looking at the root", check)


def find_source(engine: Engine, resume: int | Url) -> Source:
    """Collective. Rank 0 looks, so that all ranks agree even while another job writes there."""
    if isinstance(resume, int):
        return Source(Kind.ROLLBACK, f"step {resume}", resume)

    def look() -> tuple[int, str, int | None]:
        source = _source_at(storage_beside(engine, resume), engine)
        return source.kind.value, source.name, source.step

    kind, name, step = engine.decide_on_rank_zero("finding the checkpoint to resume from", look)
    return Source(Kind(kind), name, step)


def storage_beside(engine: Engine, url: Url) -> Storage:
    return open_storage(url, storage_options_for(engine, url))


def load_beside(engine: Engine, url: Any, into: Any, **options: Any) -> RestoreReport:
    """`waypost.load` on the engine's ranks, and with its deadline."""
    shared = {name: getattr(engine.options, name) for name in ("group", "local", "timeout")}
    report: RestoreReport = load(url, into=into, storage_options=storage_options_for(engine, url), **shared, **options)
    return report


def storage_options_for(engine: Engine, url: Url) -> Mapping[str, Any] | None:
    """The root's options, if `url` is on the same kind of store."""
    is_alike = "://" in engine.url and str(url).startswith(engine.url.partition("://")[0])
    return engine.options.storage_options if is_alike else None


def root_above(folder: str) -> str:
    """The root that a checkpoint's folder is in, or the URL itself if it is in none."""
    parts = folder.rstrip("/").rsplit("/", 2)
    return parts[0] if parts[1:2] == [CHECKPOINTS] and len(parts) == 3 and parts[2].startswith("step-") else folder


def _source_at(storage: Storage, engine: Engine) -> Source:
    own, url = root_digest(engine.storage), storage.url.rstrip("/")
    if root_digest(storage) == own:
        return Source(Kind.NEWEST, url)
    if is_file(Folder(storage)):
        return Source(Kind.FOREIGN, url)
    if not storage.exists(MANIFEST_FILE):
        if root_above(url) != url:
            raise NotFoundError(f"there is no checkpoint at {url}: it never finished, or has been removed")
        return Source(Kind.FOREIGN if read_run(storage).is_empty else Kind.OTHER_RUN, url)
    manifest = locate(storage)[1].manifest
    # A step can be in a root twice, and then a rollback to it would take the other folder.
    same_step = read_run(engine.storage).best_first(manifest.step)
    if manifest.step is not None and same_step and same_step[0].identity == manifest.identity:
        return Source(Kind.ROLLBACK, f"step {manifest.step}", manifest.step)
    return Source(Kind.OTHER_RUN, url)

"""The step of a model that a Trainer saved. `stock.reader` reads the folders that have more of its state."""

from collections.abc import Callable

from waypost.reshard.files.folder import Folder
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions

_TRAINER_STATE = "trainer_state.json"
# Returns the files of which everything was kept.
StateReader = Callable[[Contents, Folder, ReadOptions], list[str]]


def read_step(contents: Contents, folder: Folder, options: ReadOptions) -> list[str]:
    if _TRAINER_STATE in folder.names():
        contents.step = step_in(folder.json(_TRAINER_STATE))
    return []

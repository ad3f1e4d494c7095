"""The training state beside the weights of a Trainer's checkpoint."""

from collections.abc import Callable

from waypost.reshard.files.folder import Folder
from waypost.reshard.files.state_dict_reader import sanitize, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.model.contents import OPTIMIZER, Contents
from waypost.reshard.model.optimizer_states import check_user_names, is_optimizer, optimizer_of
from waypost.reshard.model.options import ReadOptions

_TRAINER_STATE, _OPTIMIZER_FILE, _SCHEDULER_FILE = "trainer_state.json", "optimizer.pt", "scheduler.pt"
_SCHEDULER = "scheduler"
# Returns the files of which everything was kept.
StateReader = Callable[[Contents, Folder, ReadOptions], list[str]]


def read_step(contents: Contents, folder: Folder, options: ReadOptions) -> list[str]:
    """Read the Trainer's step, optimizer and scheduler. Returns the files of which everything was kept."""
    names, taken = folder.names(), []
    if _TRAINER_STATE in names:
        contents.step = step_in(folder.json(_TRAINER_STATE))
    if _OPTIMIZER_FILE in names:
        saved = sanitize(read_torch(folder, _OPTIMIZER_FILE), (OPTIMIZER,), contents)
        if is_optimizer(saved):
            check_user_names(options.parameter_names, [OPTIMIZER], [OPTIMIZER], folder.url)
            contents.optimizers[OPTIMIZER] = optimizer_of(saved, OPTIMIZER, contents, options.names_for(OPTIMIZER))
            taken.append(_OPTIMIZER_FILE)
    if _SCHEDULER_FILE in names:
        contents.rest[_SCHEDULER] = sanitize(read_torch(folder, _SCHEDULER_FILE), (_SCHEDULER,), contents)
        taken.append(_SCHEDULER_FILE)
    return taken

"""docs/format.md is enough to read a checkpoint from, and leaves nothing out."""

import json
import re

import numpy as np
import pytest

from tests.universal_format import reference_reader
from tests.universal_format.reference_reader import PAGE, Newest, unseal
from tests.universal_format.saving import WEIGHT, Job, split
from waypost.checkpoint.state.values import _DECODERS
from waypost.universal_format import log_records, manifest, rank_files, run_log
from waypost.universal_format.manifest import DTYPES


def test_the_reference_reader_reads_what_waypost_writes(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {name: np.frombuffer(rng.bytes(6 * kind.itemsize), f"V{kind.itemsize}") for name, kind in DTYPES.items()}
    tensors |= {"a/rows": rng.random((301, 70)), "a/columns": WEIGHT, "scalar": np.array(7), "none": np.zeros((0, 2))}
    own = [np.arange(2), WEIGHT, np.zeros(0)]
    Job(tmp_path).save(900)
    Job(tmp_path).save(
        5,
        tensors,
        ranks=3,
        boxes={"a/rows": split((301, 70), 3), "a/columns": split(WEIGHT.shape, 3, axis=1)},
        dtypes={name: name for name in DTYPES},
        aliases={"tied": "a/rows"},
        own={"mine": own},
        values={"a/v": {"lr": 1.0}},
    )
    found = Newest(tmp_path)
    assert found.folder.name == f"step-00000005-e3-c1-{found.manifest['identity']['run'][:8]}"
    for name, expected in (tensors | {"tied": tensors["a/rows"]}).items():
        assert (found.tensor(name).shape, found.tensor(name).tobytes()) == (expected.shape, expected.tobytes())
    assert [found.tensor("mine", rank).tobytes() for rank in range(3)] == [array.tobytes() for array in own]
    assert json.dumps(found.value("a/v")) == '{"lr": 1.0}'


def test_a_pin_is_the_logs_description_of_its_checkpoint(tmp_path):
    job = Job(tmp_path)
    checkpoint = job.save(1)
    run_log.pin(job.storage, checkpoint)
    record = unseal(tmp_path / "log" / "000000000000000002.json")
    assert [unseal(tmp_path / "pins" / checkpoint.folder)["checkpoint"]] == record["checkpoints"]


def test_the_page_has_every_dtype_and_tag():
    assert {name: (dtype.itemsize, dtype.label) for name, dtype in DTYPES.items()} == reference_reader.DTYPES
    table = PAGE.partition("| Tag | Payload |")[2].partition("\n\n")[0]
    assert {tag for row in table.splitlines()[2:] for tag in re.findall(r"`(\w+)`", row.split("|")[1])} == {*_DECODERS}


@pytest.mark.parametrize(
    "record",
    [
        manifest.Manifest,
        manifest.TensorEntry,
        manifest.Lineage,
        rank_files.RankIndex,
        rank_files.StoredFile,
        log_records.CheckpointRecord,
        log_records.LogRecord,
        log_records.Pin,
        log_records.Branch,
        manifest.InitialSetup,
    ],
)
def test_the_page_has_every_field(record):
    assert [field for field in record.__struct_fields__ if f"`{field}`" not in PAGE] == []

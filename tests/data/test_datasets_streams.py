"""Streams of the `datasets` package. What the stream itself yields is the truth."""

import json
import random

import pytest
import torch

from tests.data.streaming import check_resumes, flat, loader_of, take
from waypost import DataLoader, MismatchError, UsageError

datasets = pytest.importorskip("datasets")
parquet = pytest.importorskip("pyarrow.parquet")

SIZES = (40, 3, 70, 25)


def rows(first, count):
    return [{"id": it, "ids": [it + 1] * (it % 5)} for it in range(first, first + count)]


def in_memory(first=0, count=90, shards=3):
    return datasets.Dataset.from_list(rows(first, count)).to_iterable_dataset(num_shards=shards)


def generate(firsts):
    for first in firsts:
        yield from rows(first, 35)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number, size in enumerate(SIZES):
        part = rows(1000 * number, size)
        (folder / f"{number}.json").write_text("".join(json.dumps(row) + "\n" for row in part))
        parquet.write_table(
            datasets.Dataset.from_list(part).data.table, folder / f"{number}.parquet", row_group_size=16
        )

    def load(kind, pattern="*"):
        paths = sorted(map(str, folder.glob(f"{pattern}.{kind}")))
        return datasets.load_dataset(kind, data_files=paths, split="train", streaming=True, cache_dir=str(folder))

    return load


def double(batch):
    return {"id": [2 * it + half for it in batch["id"] for half in (0, 1)]}


async def later(row):
    return {"id": row["id"] + 1}


def mixed(strategy, **options):
    parts = [in_memory(0, 60), in_memory(1000, 24).map(lambda row: {"id": -row["id"]})]
    return datasets.interleave_datasets(parts, stopping_strategy=strategy, **options)


STREAMS = {
    "json": lambda load: load("json"),
    "parquet": lambda load: load("parquet"),
    "row groups": lambda load: load("parquet").reshard(),
    "generator": lambda load: datasets.IterableDataset.from_generator(generate, gen_kwargs={"firsts": [0, 100, 200]}),
    "map and filter": lambda load: load("json").map(lambda row: {"x": 1}).filter(lambda row: row["id"] % 3),
    "batched": lambda load: load("parquet").map(double, batched=True, batch_size=9, remove_columns="ids"),
    "batched filter": lambda load: in_memory().filter(lambda ids: [it > 50 for it in ids], False, "id", True, 7),
    "async": lambda load: in_memory().map(later),
    "indices": lambda load: in_memory().map(lambda row, at: {"at": at}, with_indices=True).add_column("n", range(90)),
    "columns": lambda load: (
        in_memory().rename_column("id", "n").select_columns("n").cast_column("n", datasets.Value("float32"))
    ),
    "torch": lambda load: load("parquet").with_format("torch"),
    "numpy map": lambda load: (
        in_memory().with_format("numpy").map(lambda it: {"id": it["id"] * 2}, batched=True, batch_size=8)
    ),
    "arrow map": lambda load: (
        in_memory().with_format("arrow").map(lambda it: it.select(["id"]), batched=True, batch_size=8).with_format(None)
    ),
    "skip and take": lambda load: load("json").skip(30).take(50),
    "shuffle and take": lambda load: in_memory().shuffle(seed=3, buffer_size=20).take(45),
    "repeat": lambda load: in_memory(count=25).repeat(3),
    "concatenate": lambda load: datasets.concatenate_datasets([load("json"), in_memory(9000).map(lambda row: row)]),
    "in turn": lambda load: mixed("first_exhausted"),
    "by lot": lambda load: mixed("first_exhausted", probabilities=[0.6, 0.4], seed=1),
    "oversampled": lambda load: mixed("all_exhausted", probabilities=[0.5, 0.5], seed=2),
    "each once": lambda load: mixed("all_exhausted_without_replacement", probabilities=[0.2, 0.8], seed=2),
}


@pytest.mark.parametrize("name", STREAMS)
def test_an_epoch_has_what_the_stream_yields_and_resumes_anywhere(files, name):
    stream = STREAMS[name](files)
    truth = list(map(repr, stream))
    for epoch in check_resumes(stream, every=2, shuffle=False):
        assert list(map(repr, epoch)) == truth
    shuffled = list(map(repr, check_resumes(stream, every=5, shuffle_buffer=16)[0]))
    assert shuffled != truth
    assert sorted(shuffled) == sorted(truth)


@pytest.mark.parametrize("name", ["json", "parquet", "generator", "batched", "concatenate", "each once", "torch"])
def test_its_own_shuffle_loses_nothing_in_any_lane_or_worker(files, name):
    stream = STREAMS[name](files)
    truth = sorted(map(repr, stream))
    stream = stream.shuffle(seed=7, buffer_size=30).map(lambda row: row)
    first, second = (list(map(repr, epoch)) for epoch in check_resumes(stream, every=3, lanes=3))
    assert first != second
    assert sorted(first) == sorted(second) == truth
    assert list(map(repr, flat(loader_of(stream, lanes=3, num_workers=2)))) == first


def test_random_maps_repeat_on_resume_and_differ_from_each_other():
    stream = in_memory().map(lambda row: {"a": random.random()}).map(lambda row: {"b": random.random()})
    first, second = check_resumes(stream.filter(lambda row: random.random() < 0.7), lanes=3, shuffle_buffer=9)
    assert len({row[key] for row in first + second for key in "ab"}) == 2 * len(first + second)


def test_a_packed_stream_has_every_token(files):
    stream = files("json").rename_column("ids", "input_ids").shuffle(seed=0, buffer_size=20)
    batches = list(DataLoader(stream, global_batch=4, pack=8, lanes=2))
    tokens = torch.cat([batch["input_ids"][batch["attention_mask"] == 1] for batch in batches])
    assert sorted(tokens.tolist()) == flat(row["ids"] for row in files("json"))


def test_a_resume_in_one_large_file_maps_little_and_reads_no_earlier_row_group(tmp_path):
    path, mapped = tmp_path / "all.parquet", []
    parquet.write_table(datasets.Dataset.from_list(rows(0, 3000)).data.table, path, row_group_size=100)
    stream = datasets.load_dataset(
        "parquet", data_files=str(path), split="train", streaming=True, cache_dir=str(tmp_path)
    )
    stream = stream.map(lambda row: mapped.append(row["id"]) or row).shuffle(seed=0, buffer_size=100)
    loader = loader_of(stream)
    read = flat(take(loader, 245))
    with path.open("r+b") as file:
        file.write(bytes(parquet.read_metadata(path).row_group(20).column(0).dictionary_page_offset))
    mapped.clear()
    rest = flat(loader_of(stream, loader.state_dict()))
    assert sorted(row["id"] for row in read + rest) == list(range(3000))
    assert len(mapped) <= len(rest) + 150


def test_another_stream_is_refused_on_resume(files):
    def shuffled(stream, seed=0, size=10):
        return stream.shuffle(seed=seed, buffer_size=size)

    state = loader_of(shuffled(files("json", "[012]"))).state_dict()
    loader_of(shuffled(files("json", "[012]")), state)
    others = [
        shuffled(files("json", "[013]")),
        shuffled(files("json", "[012]"), 1),
        shuffled(files("json", "[012]"), 0, 9),
    ]
    for other in others:
        with pytest.raises(MismatchError, match="another order"):
            loader_of(other, state)
    with pytest.raises(MismatchError, match="another order"):
        loader_of(in_memory(1), loader_of(in_memory(0)).state_dict())


def test_a_file_that_has_lost_a_line_before_the_position_is_refused(tmp_path):
    def shuffled(rows):
        (path := tmp_path / "all.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        stream = datasets.load_dataset("json", data_files=str(path), streaming=True, cache_dir=str(tmp_path))
        return stream["train"].map(lambda row: row).shuffle(seed=0, buffer_size=100)

    take(loader := loader_of(shuffled(rows(0, 300))), 12)
    with pytest.raises(MismatchError, match="other samples"):
        take(loader_of(shuffled(rows(1, 299)), loader.state_dict()), 1)


def test_an_untested_release_is_taken_only_if_it_reads_as_the_loader_does(monkeypatch):
    monkeypatch.setattr(datasets, "__version__", "99.0.0.dev0")
    assert flat(loader_of(in_memory(), shuffle=False)) == rows(0, 90)
    iterate = datasets.IterableDataset.__iter__
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda self: reversed(list(iterate(self))))
    with pytest.raises(UsageError, match="cannot resume the streams of datasets 99"):
        loader_of(in_memory())


def with_its_own_iter(stream):
    class Some(datasets.IterableDataset):
        def __iter__(self):
            return (row for row in super().__iter__() if row["ids"])

    return Some(stream._ex_iterable)


def split_by_node(stream):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, 0, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.shuffle(), "without a seed"),
        (lambda it: datasets.interleave_datasets([it, it], [0.5, 0.5]), "without a seed"),
        (lambda it: it.shuffle(seed=0).skip(5), r"call .skip\(5\) before .shuffle"),
        (lambda it: it.map(double, batched=True, batch_size=None), "no fixed size"),
        (lambda it: it.with_format("arrow"), "gives arrow tables"),
        (
            lambda it: datasets.concatenate_datasets([it.select_columns("id"), it.select_columns("ids")], axis=1),
            "cannot be resumed",
        ),
        (lambda it: datasets.IterableDatasetDict(train=it), "one split"),
        (with_its_own_iter, "__iter__ of its own"),
        (split_by_node, "pass the whole stream"),
    ],
)
def test_what_could_not_be_resumed_is_refused(change, message):
    with pytest.raises(UsageError, match=message):
        loader_of(change(in_memory()))

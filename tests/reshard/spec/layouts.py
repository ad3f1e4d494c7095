"""Checkpoints made and read with plain torch. No two elements of one are equal, so any misplaced one shows."""

from itertools import count
from math import prod
from textwrap import dedent

import torch

import waypost

# Each slot is its weight times a factor, which keeps padding zero.
SLOTS = {"exp_avg": 2, "exp_avg_sq": 3, "master": 5}
_names = count()


def indexed(**shapes):
    """Tensors of the given shapes whose elements all differ. `_` in a name stands for a dot."""
    return indexed_as({name.replace("_", "."): shape for name, shape in shapes.items()})


def indexed_as(shapes):
    made, at = {}, 1
    for name, shape in shapes.items():
        made[name] = torch.arange(at, at + prod(shape), dtype=torch.float32).reshape(shape)
        at += prod(shape)
    return made


def trained(model, **rest):
    """A state as a training script saves it. The optimizer lists a tied weight under its first name."""
    model = _packed(model)
    names = list({id(tensor): name for name, tensor in reversed(model.items())}.values())
    names = [name for name in model if name in names]
    groups = [[name for name in names if ("norm" in name) == is_norm] for is_norm in (False, True)]
    ids = {name: at for at, name in enumerate(groups[0] + groups[1])}
    state = {
        at: {"step": torch.tensor(7.0), **{slot: model[name].float() * factor for slot, factor in SLOTS.items()}}
        for name, at in ids.items()
    }
    saved = [
        {"lr": 0.5, "weight_decay": decay, "params": [ids[name] for name in group], "param_names": group}
        for group, decay in zip(groups, (0.1, 0.0), strict=True)
    ]
    return {"model": model, "optimizer": {"state": state, "param_groups": saved}, "step": 7, **rest}


def _packed(model):
    copies = {id(tensor): tensor.clone(memory_format=torch.contiguous_format) for tensor in model.values()}
    return {name: copies[id(tensor)] for name, tensor in model.items()}


def save(folder, files):
    for path, state in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / path)
    return folder


def load_all(folder):
    return {path.relative_to(folder).as_posix(): torch.load(path) for path in sorted(folder.rglob("*.pt"))}


def spec_in(folder, text):
    (path := folder / f"spec{next(_names)}.yaml").write_text(dedent(text).lstrip("\n"))
    return path


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=0, msg=name)


def by_name(state):
    """Each parameter's slots, and its group's position and options."""
    optimizer, slots, groups = state["optimizer"], {}, {}
    for position, group in enumerate(optimizer["param_groups"]):
        for at, name in zip(group["params"], group["param_names"], strict=True):
            slots |= {(name, slot): value for slot, value in optimizer["state"][at].items()}
            groups[name] = position, group["lr"], group["weight_decay"]
    slots |= {(name, "master"): value for name, value in state.get("optimizer_master", {}).items()}
    return slots, groups


def assert_same_state(found, wanted):
    assert_equal(found.get("model", {}), wanted["model"])
    (slots, groups), (wanted_slots, wanted_groups) = by_name(found), by_name(wanted)
    assert_equal(slots, wanted_slots)
    assert groups == wanted_groups
    assert found["step"] == wanted["step"]
    assert _ties(found.get("model", {})) == _ties(wanted["model"])
    steps = [value.data_ptr() for (_, slot), value in slots.items() if slot == "step"]
    assert len(set(steps)) == len(steps)


def _ties(model):
    held = {name: (tensor.data_ptr(), tensor.shape) for name, tensor in model.items() if tensor.numel()}
    return {(a, b) for a in held for b in held if held[a] == held[b]}


def gathered(folder, text, files, **options):
    """Read rank files through a spec. Returns the whole state and the report."""
    source, target = save(folder / f"in{next(_names)}", files), folder / f"out{next(_names)}.pt"
    spec = spec_in(folder, text)
    try:
        report = waypost.convert(source, target, to="torch", spec=spec, **options)
    except waypost.WaypostError:
        assert not target.exists()
        raise
    return torch.load(target), report


def scattered(folder, text, state, only=(), **settings):
    """Write a whole state through a spec. Returns the rank files and the report."""
    source, target = save(folder / f"in{next(_names)}", {"whole.pt": state}), folder / f"out{next(_names)}"
    spec = spec_in(folder, text)
    if "files:" not in text:
        report = waypost.convert(source, target / "one.pt", to="torch", to_spec=spec, to_settings=settings, only=only)
    else:
        report = waypost.convert(source, target, to="torch", to_spec=spec, to_settings=settings, only=only)
    return load_all(target), report


def assert_both_ways(folder, text, whole, stored, config=None, **settings):
    """Check reading and writing against independently built states. `stored` has each file's model."""
    rest = {"config": config} if config else {}
    files = {path: trained(model, **rest) for path, model in stored.items()}
    found, _ = gathered(folder, text, files, settings=settings)
    assert_same_state(found, trained(whole))
    assert list(found["model"]) == list(whole)
    written, _ = scattered(folder, text, trained(whole, **rest), **settings)
    assert written.keys() == files.keys()
    for path, state in files.items():
        assert_same_state(written[path], state)
    return found, written


def ranks(models):
    return {f"r{rank}.pt": model for rank, model in enumerate(models)}


def by_sections(tensor, sections, cut, axis=0):
    pieces = [cut(section) for section in tensor.split(sections, axis)]
    return [torch.cat(own, axis) for own in zip(*pieces, strict=True)]


def interleaved(parts, groups):
    return torch.cat([piece for group in zip(*(part.chunk(groups) for part in parts), strict=True) for piece in group])

"""Mixtral's experts."""

from dataclasses import replace
from typing import Any

from waypost.errors import MismatchError
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.side_files import quantisation_of
from waypost.reshard.model.contents import Contents

PER_EXPERT = ".block_sparse_moe."


def is_mixtral(contents: Contents, config: dict[str, Any]) -> bool:
    return config.get("model_type") == "mixtral" and "auto_map" not in config and quantisation_of(contents) is None


def is_per_expert(contents: Contents) -> bool:
    return any(PER_EXPERT in name for name in contents.model)


def convert_experts(contents: Contents, config: dict[str, Any], *, fuse: bool) -> Contents:
    """Convert Mixtral's experts from one tensor each to the stacks of transformers 5 (`fuse`), or back."""
    from waypost.reshard.spec import from_stored, parse_spec, to_stored

    spec, before = parse_spec(spec_text("mixtral")), replace(contents, config=config, parameters=set())
    after = (from_stored if fuse else to_stored)(spec, before, {})
    if fuse:
        experts = config.get("num_local_experts")
        for name, stack in after.weights.items():
            if ".mlp.experts." in name and experts not in (None, stack.shape[0]):
                raise MismatchError(f"{contents.url} has {stack.shape[0]} experts for {name}, and its config {experts}")
    return replace(after, config=contents.config, parameters=contents.parameters)

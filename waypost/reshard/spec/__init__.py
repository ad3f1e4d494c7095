"""The spec language of docs/specs.md. A spec relates the tensors that a layout **stores** to **whole** ones.

`parsing` builds a `schema.Spec` from the elements in `syntax`, and `parameters` finds the values for its expressions.
`gather_scatter` applies it, using `matching` (names and numbers), `transforms` (elements), `rank_grid` (ranks) and
`param_state` (optimizers and ties).
"""

from waypost.reshard.spec.gather_scatter import describes, from_stored, gather, scatter, to_stored
from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.parsing import parse_spec
from waypost.reshard.spec.schema import Spec

__all__ = ["ParameterValues", "Spec", "describes", "from_stored", "gather", "parse_spec", "scatter", "to_stored"]

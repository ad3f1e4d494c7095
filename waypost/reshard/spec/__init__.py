"""The spec language of docs/specs.md. A spec relates the tensors that a layout **stores** to **whole** ones.

`parsing` and `rule_parsing` build a `schema.Spec` from `yaml_nodes`, `patterns` and `expressions`, and `parameters`
finds the values for its expressions. `stored_to_whole` and `whole_to_stored` apply it, using `matching` (names),
`numbering` (layers and experts), `placement` (ranks), `transforms` (elements) and `param_state` (optimizers and ties).
"""

from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.parsing import parse_spec
from waypost.reshard.spec.schema import Spec
from waypost.reshard.spec.stored_to_whole import describes, from_stored, gather
from waypost.reshard.spec.whole_to_stored import scatter, to_stored

__all__ = ["ParameterValues", "Spec", "describes", "from_stored", "gather", "parse_spec", "scatter", "to_stored"]

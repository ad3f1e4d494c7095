"""What the driver, the workers and the commands share.

`messages` pass between the workers and the controller, as do a pipeline's `plans` and the `gathers` of a sum.
`questions` come from the commands, and `config` has a job's options.
"""

from msgspec import Struct


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    """It travels as MessagePack, tagged with the name of its class."""

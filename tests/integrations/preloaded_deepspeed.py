"""For the ranks' fork server, which then spares each rank the import."""

from tests.integrations.sharded_engines import import_deepspeed

import_deepspeed()

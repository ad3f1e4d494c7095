"""A local Ray that stays on loopback and can run Ray Train, which needs the agent that waypost's own leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray

from waypost.runtime import ray_connection


@contextmanager
def ray_for_train(**options: Any) -> Iterator[None]:
    without_agents = ray_connection.without_agents
    with patch.object(ray_connection, "without_agents", lambda _: without_agents(["dashboard"])):
        ray_connection.start_local_ray(num_cpus=3, object_store_memory=1 << 28, **options)
    try:
        yield
    finally:
        ray.shutdown()

"""Settings that every test, and every process a test starts, runs under."""

import os

# Left alone, these libraries report usage, probe cloud metadata or pick an outside interface.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
)

"""The code of scripts/test-versions. It needs only the standard library."""

"""scripts/test-gpu. Its own process needs only the standard library, and never touches a GPU."""

"""Build requests, and run those whose outputs are not cached."""

"""Task loading from users' tables, and the built-in task generators."""

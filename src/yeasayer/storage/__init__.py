"""The run directory, its manifest and the output cache."""

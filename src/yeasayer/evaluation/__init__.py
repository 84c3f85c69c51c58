"""Out-of-fold predictions and their metrics, shared by all commands."""

"""Types shared by all other packages."""

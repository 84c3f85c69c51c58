"""`calibrate`: fit a threshold without labels."""

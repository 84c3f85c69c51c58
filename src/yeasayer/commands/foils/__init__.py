"""`foils`: generate minimal foils with a model."""

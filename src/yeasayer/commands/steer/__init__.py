"""`steer`: add directions to activations."""

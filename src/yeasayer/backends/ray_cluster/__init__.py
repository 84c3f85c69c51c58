"""Data-parallel inference on a Ray cluster, with one copy of the model in each worker."""

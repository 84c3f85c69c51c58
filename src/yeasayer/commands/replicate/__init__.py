"""`replicate`: run the paper's studies."""

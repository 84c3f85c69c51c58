"""Run inference on a Hugging Face causal language model with local weights."""

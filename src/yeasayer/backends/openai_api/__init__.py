"""Inference on OpenAI, vLLM, llama-server, Ollama and compatible servers."""

from yeasayer.backends.openai_api.backend import OpenAIBackend

__all__ = ["OpenAIBackend"]

"""Run llama.cpp's llama-server on a float32 GGUF conversion of a SmolLM2 model."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import gguf
import httpx2
from huggingface_hub import hf_hub_download
from safetensors import safe_open

# A program that is named but missing fails the tests, so that CI cannot skip them unnoticed.
SERVER_EXECUTABLE = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
MISSING_SERVER_MESSAGE = (
    "no llama-server on PATH: run .ci/install-llama-server and set "
    "LLAMA_SERVER=.venv/llama/bin/llama-server"
)
# By default, the KV cache and flash attention use float16.
FLOAT32_OPTIONS = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"
_STARTUP_TIMEOUT_SECONDS = 120


@contextmanager
def start_llama_server(gguf_path, options):
    """Yield the URL of a llama-server on loopback. `options` is a space-separated string."""
    if SERVER_EXECUTABLE is None:
        raise SystemExit(MISSING_SERVER_MESSAGE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = f"--host 127.0.0.1 --port {port} {options}".split()
    command = [SERVER_EXECUTABLE, "--model", gguf_path, *arguments]
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            if not _wait_until_healthy(server, url):
                log.seek(0)
                raise RuntimeError(f"llama-server did not start: {log.read().decode()}")
            yield url
        finally:
            server.kill()


def _wait_until_healthy(server, url):
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if httpx2.get(f"{url}/health", trust_env=False).is_success:
                return True
        time.sleep(0.2)
    return False


def export_gguf(repository, output_path):
    """Write a Llama-architecture hub model with a SmolLM tokenizer as a float32 GGUF file."""
    config = _download_json(repository, "config.json")
    writer = gguf.GGUFWriter(output_path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_tokenizer(writer, repository, config)
    _add_weights(writer, repository, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _download_json(repository, name):
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def _add_tokenizer(writer, repository, config):
    tokenizer = _download_json(repository, "tokenizer.json")
    tokenizer_config = _download_json(repository, "tokenizer_config.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token in control_tokens else gguf.TokenType.NORMAL
            for token in tokens
        ]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])


def _add_weights(writer, repository, config):
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with safe_open(hf_hub_download(repository, "model.safetensors"), "pt") as weights:
        for name in weights.keys():  # noqa: SIM118 (not a dictionary)
            tensor = weights.get_tensor(name).float().numpy()
            if head_count := head_counts.get(name.split(".")[-2]):
                # transformers rotates each head's two halves; llama.cpp rotates adjacent pairs.
                halves = tensor.reshape(head_count, 2, -1, tensor.shape[1])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight",)), tensor)

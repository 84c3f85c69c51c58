"""A loopback mock of an OpenAI-compatible server, vLLM, llama-server or Ollama."""

import json
import math
import socket
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "judge"
CONTROL_TOKEN = "<|im_end|>"


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict | None

    @property
    def prompt(self):
        return self.body.get("prompt") or "\n".join(
            message["content"] for message in self.body["messages"]
        )


@dataclass
class Response:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def make_error_response(status, message, headers=None, **fields):
    return Response(status, {"error": {"message": message, **fields}}, headers or {})


def compute_true_margin(prompt):
    """Return the mock model's margin, a deterministic value from -3 to 3 for each prompt."""
    return zlib.crc32(prompt.encode()) / 2**32 * 6 - 3


def compute_top_tokens(prompt):
    yes_probability = 1 / (1 + math.exp(-compute_true_margin(prompt)))
    filler_tokens = [(f"w{rank}", 0.001 / (rank + 1)) for rank in range(30)]
    tokens = [("YES", 0.9 * yes_probability), ("NO", 0.9 * (1 - yes_probability)), *filler_tokens]
    return [
        (token, math.log(probability))
        for token, probability in sorted(tokens, key=lambda pair: -pair[1])
    ]


@dataclass
class MockServer:
    """Use as a context manager.

    Attributes:
        tokens: Maps a prompt to (first token, log-probability) pairs, most probable first.
        script: Called with each generation request. Returns a Response, or None for the default.
        edit_response: Mutates the body of each default response.
        sampled_rank: The rank of the token that is sampled at a temperature above 0.
        context_length: The word limit. Truncation is silent, except in Ollama with truncate=False.
        weights: The identity of the loaded model, reported in this kind of server's own field.
    """

    kind: str = "compatible"
    tokens: object = compute_top_tokens
    script: object = None
    edit_response: object = None
    sampled_rank: int = 0
    context_length: int = 10**9
    weights: str = "first"
    chat_template: str | None = "{{ messages }}"
    calls: list = field(default_factory=list)
    generations: list = field(default_factory=list)

    def __enter__(self):
        self.stopped = threading.Event()
        self._sockets = []
        self._listen(0)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        """Stop listening and drop every open connection, as a killed process does."""
        self.stopped.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def restart(self):
        """Listen again at the same address."""
        self.stopped.clear()
        self._listen(self._http.server_port)

    def _listen(self, port):
        self._http = _Server(("127.0.0.1", port), _Handler)
        self._http.mock = self
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    def handle_request(self, call):
        self.calls.append(call)
        if not call.path.partition("?")[0].endswith(("completions", "/api/chat", "/api/generate")):
            return self._serve_metadata(call)
        self.generations.append(call)
        return (self.script and self.script(call)) or self._generate_completion(call)

    def _serve_metadata(self, call):
        match self.kind, call.path.partition("?")[0]:
            case kind, "/v1/models":
                owner = {"llama-server": "llamacpp", "ollama": "library"}.get(kind, kind)
                card = {"id": MODEL, "owned_by": owner, "created": len(self.calls)}
                return Response(200, {"data": [card | {"root": self.weights}]})
            case "ollama", "/api/tags":
                tag = {"name": f"{MODEL}:latest", "digest": self.weights}
                return Response(200, {"models": [tag]})
            case "llama-server", "/props":
                fallback_prefix = (
                    "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role"
                )
                template = self.chat_template or f"{fallback_prefix} + '\n' + message.content"
                return Response(200, {"model_path": self.weights, "chat_template": template})
            case "vllm" | "llama-server", "/tokenize":
                if "messages" in call.body and not self.chat_template:
                    return make_error_response(400, "you must provide a chat template")
                text = call.body.get("prompt") or call.body.get("content", "")
                return Response(200, {"tokens": list(text.replace(CONTROL_TOKEN, "\0").encode())})
        return make_error_response(404, "Not found")

    def _generate_completion(self, call):
        body, is_native_api = call.body, call.path.startswith("/api")
        options = body.get("options", body)
        word_count, context_length = (
            len(call.prompt.split()),
            options.get("num_ctx", self.context_length),
        )
        if is_native_api and word_count > context_length and body.get("truncate") is False:
            return Response(400, {"error": "the input length exceeds the context length"})
        tokens = self.tokens(call.prompt)
        text, logprob = tokens[self.sampled_rank if options["temperature"] else 0]
        top_pairs = tokens[: body.get("top_logprobs") or body.get("logprobs") or 0]
        top_logprobs = [{"token": token, "logprob": value} for token, value in top_pairs]
        positions = (
            [{"token": text, "logprob": logprob, "top_logprobs": top_logprobs}]
            if top_logprobs
            else None
        )
        message_fields = {"message": {"content": text}} if "messages" in body else {}
        if is_native_api:
            response_body = {
                **(message_fields or {"response": text}),
                "logprobs": positions,
                "done_reason": "stop",
            }
        else:
            legacy_logprobs = {"tokens": [text], "top_logprobs": [dict(top_pairs)]}
            logprobs = (
                {"content": positions}
                if message_fields or self.kind == "llama-server"
                else legacy_logprobs
            )
            choice = {
                **(message_fields or {"text": text}),
                "logprobs": logprobs,
                "finish_reason": "stop",
            }
            usage = {"prompt_tokens": min(word_count + 4, context_length)}
            response_body = {"choices": [choice], "usage": usage, "system_fingerprint": "fp_1"}
        response_body["model"] = body["model"]
        if self.edit_response:
            self.edit_response(response_body)
        return Response(200, response_body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not self.mock.stopped.is_set():
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def setup(self):
        super().setup()
        self.server.mock._sockets.append(self.connection)

    def do_POST(self):
        request_bytes = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.mock.handle_request(
            RecordedRequest(self.path, headers, json.loads(request_bytes or "null"))
        )
        body = response.body if isinstance(response.body, str) else json.dumps(response.body)
        self.send_response(response.status)
        for name, value in {**response.headers, "Content-Length": len(body.encode())}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass

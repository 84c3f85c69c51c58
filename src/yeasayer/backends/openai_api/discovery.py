"""Identify the kind of server and its loaded model, using only unbilled endpoints."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from pydantic import BaseModel, JsonValue, RootModel

from yeasayer.backends.openai_api.http_client import HttpClient, RequestRejectedError
from yeasayer.backends.openai_api.server_kinds import ServerKind
from yeasayer.core.errors import InputError, format_values, suggest_match

# The prefix of llama-server's fallback template for a model without a chat template.
_FALLBACK_TEMPLATE_PREFIX = (
    "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role + '\n'"
)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A model's metadata from its server. `identity` changes when the model changes."""

    name: str
    kind: ServerKind
    identity: dict[str, JsonValue]
    has_chat_template: bool = True
    chat_template: str = ""


class _ModelCard(BaseModel):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None
    created: JsonValue = None
    root: str | None = None
    parent: str | None = None
    meta: dict[str, JsonValue] | None = None

    @property
    def names(self) -> list[str]:
        return [self.id, self.id.removesuffix(".gguf"), *(self.aliases or ())]


class _ModelList(BaseModel):
    data: list[_ModelCard] | None = None


class _LlamaServerProps(BaseModel):
    model_path: str = ""
    chat_template: str = ""
    build_info: str = ""


class _OllamaTag(BaseModel):
    name: str
    digest: str


class _OllamaTagList(BaseModel):
    models: list[_OllamaTag]


class _TgiInfo(BaseModel):
    router: str


_AnyJson = RootModel[JsonValue]
_KINDS_BY_OWNER: dict[str | None, ServerKind] = {
    "llamacpp": "llama-server",
    "vllm": "vllm",
    "sglang": "sglang",
}


def discover_model(http_client: HttpClient, model: str, kind: ServerKind | None) -> ServedModel:
    """Describe `model`. With `kind=None`, the kind of server is detected."""
    if kind in ("azure", "gemini"):
        # Their model lists hold nothing that identifies a deployment or a version.
        return ServedModel(model, kind, {"weights": None})
    url = f"{http_client.address.base_url}/models"
    model_list = http_client.send_optional_request(url, _ModelList)
    cards = (model_list and model_list.data) or []
    kind = kind or _detect_kind(http_client, cards)
    if kind in (None, "ollama"):
        url = f"{http_client.address.root}/api/tags"
        if tags := http_client.send_optional_request(url, _OllamaTagList):
            return _describe_ollama_model(tags.models, model)
    # A proxy may not forward the model list, and gateways list only some of their models.
    cards = cards or [_ModelCard(id=model)]
    card = next((card for card in cards if card.id == model), _ModelCard(id=model))
    match kind:
        case "openai":
            return ServedModel(model, kind, {"created": card.created})
        case "llama-server":
            return _describe_llama_server_model(http_client, _find_llama_server_card(cards, model))
        case "vllm":
            return _describe_vllm_model(http_client, _find_card(cards, model))
    # `created` is omitted, because these servers set it to the time of the request.
    return ServedModel(model, kind or "compatible", {"weights": card.root})


def _detect_kind(http_client: HttpClient, cards: Sequence[_ModelCard]) -> ServerKind | None:
    """Return the kind that `cards` show. It comes first, because SGLang imitates /api/tags."""
    owners = {card.owned_by for card in cards}
    if len(owners) != 1:
        return None
    # TGI names the model as its own owner.
    if cards[0].owned_by == cards[0].id:
        info = http_client.send_optional_request(f"{http_client.address.root}/info", _TgiInfo)
        if info and info.router.startswith("text-generation"):
            return "tgi"
    return _KINDS_BY_OWNER.get(cards[0].owned_by)


def _describe_llama_server_model(http_client: HttpClient, card: _ModelCard) -> ServedModel:
    url = f"{http_client.address.root}/props?{urlencode({'model': card.id})}"
    props = http_client.send_optional_request(url, _LlamaServerProps) or _LlamaServerProps()
    adapters = http_client.send_optional_request(
        url.replace("/props?", "/lora-adapters?"), _AnyJson
    )
    identity: dict[str, JsonValue] = {
        # n_ctx is omitted, so that a run resumes after the context length is increased.
        **{name: value for name, value in (card.meta or {}).items() if name != "n_ctx"},
        **props.model_dump(),
        "chat_template": hashlib.sha256(props.chat_template.encode()).hexdigest(),
        "adapters": adapters.root if adapters else None,
        "files": _stat_weight_files(http_client, props.model_path),
    }
    has_template = not props.chat_template.startswith(_FALLBACK_TEMPLATE_PREFIX)
    return ServedModel(card.id, "llama-server", identity, has_template, props.chat_template)


def _describe_vllm_model(http_client: HttpClient, card: _ModelCard) -> ServedModel:
    identity: dict[str, JsonValue] = {
        "weights": card.root,
        "parent": card.parent,
        "files": _stat_weight_files(http_client, card.root or ""),
    }
    chat_body = {"model": card.id, "messages": [{"role": "user", "content": "?"}]}
    try:
        http_client.send_request(f"{http_client.address.root}/tokenize", _AnyJson, chat_body)
    except RequestRejectedError as rejection:
        return ServedModel(card.id, "vllm", identity, "chat template" not in rejection.reason)
    return ServedModel(card.id, "vllm", identity)


def _describe_ollama_model(tags: Sequence[_OllamaTag], model: str) -> ServedModel:
    for tag in tags:
        if tag.name.casefold() in (model.casefold(), f"{model}:latest".casefold()):
            return ServedModel(tag.name, "ollama", {"digest": tag.digest})
    raise _build_unknown_model_error(model, [tag.name for tag in tags])


def _find_llama_server_card(cards: Sequence[_ModelCard], model: str) -> _ModelCard:
    """Return the card for `model`. With one model loaded, llama-server accepts any name."""
    if len(cards) > 1 or model in cards[0].names:
        return _find_card(cards, model)
    logging.getLogger(__name__).warning(
        "The server's only model is named %r. The results use that name.", cards[0].id
    )
    return cards[0]


def _find_card(cards: Sequence[_ModelCard], model: str) -> _ModelCard:
    for card in cards:
        if model in card.names:
            return card
    raise _build_unknown_model_error(model, [card.id for card in cards])


def _build_unknown_model_error(model: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"The server has no model named {model!r}. It serves {format_values(names) or 'none'}: "
        f"pass one of these names.{suggest_match(model, names)}"
    )


def _stat_weight_files(http_client: HttpClient, weights_path: str) -> JsonValue:
    """Return the sizes and mtimes of local weight files: a fine-tune often reuses a path."""
    path = Path(weights_path)
    if not (http_client.address.is_loopback and path.is_absolute()):
        return None
    try:
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        return [[file.stat().st_size, file.stat().st_mtime_ns] for file in files]
    except OSError:  # The server runs in a container, or as another user.
        return None

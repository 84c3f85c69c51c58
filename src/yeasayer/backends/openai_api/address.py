"""Parse a server URL, and select the API key that may be sent to it."""

import ipaddress
import os
import re
from dataclasses import dataclass, replace
from urllib.parse import quote

import httpx2

from yeasayer.backends.openai_api.server_kinds import ServerKind
from yeasayer.core.errors import InputError

_OPENAI_HOST = "api.openai.com"
_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_SECRET_VARIABLES = (_OPENAI_KEY_VARIABLE, "OPENAI_ADMIN_KEY")
_ENDPOINT_PATTERN = re.compile(
    r"(?:/chat/completions|/completions|/api/chat|/api/generate|/decisions)$"
)
_API_VERSION_PATTERN = re.compile(r"\?api-version=(\d{4}-\d\d-\d\d(?:-preview)?|preview|v1)$")
_AZURE_HOST_SUFFIXES = (
    ".openai.azure.com",
    ".cognitiveservices.azure.com",
    ".services.ai.azure.com",
)
_GEMINI_HOST = "generativelanguage.googleapis.com"


@dataclass(frozen=True, slots=True)
class ServerAddress:
    """An OpenAI-style base URL that contains no credentials.

    Attributes:
        api_version: Azure's `api-version` query, which every request repeats.
        is_decisions: The URL named the decisions endpoint.
    """

    base_url: str
    host: str
    api_version: str | None = None
    is_decisions: bool = False

    @classmethod
    def from_url(cls, server: str) -> ServerAddress:
        """Parse `server`, which may be a root URL, a base URL or an endpoint URL."""
        # Error messages omit the URL, because its invalid part may be a secret.
        server, api_version = server.strip(), None
        if version_match := _API_VERSION_PATTERN.search(server):
            server, api_version = server[: version_match.start()], version_match[1]
        if any(delimiter in server for delimiter in "@?#"):
            raise InputError(
                "The URL in --server must not contain a user name, a password or a query other "
                "than Azure's api-version. Put the API key in an environment variable, and pass "
                "its name as --api-key-env."
            )
        try:
            url = httpx2.URL(server)
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise InputError("--server must be a full URL, such as http://localhost:8080/v1.")
        endpoint_path = url.path.rstrip("/")
        path = _ENDPOINT_PATTERN.sub("", endpoint_path) or _get_default_path(url.host, api_version)
        is_decisions = endpoint_path.endswith("/decisions")
        address = cls(str(url.copy_with(path=path)), url.host, api_version, is_decisions)
        if address.is_openai and url.scheme != "https":
            raise InputError(
                "--server must use HTTPS for OpenAI, to encrypt the API key: "
                f"https://{url.host}/v1."
            )
        return address

    def add_deployment(self, model: str) -> ServerAddress:
        """Return the address of Azure's deployment `model`, unless the URL needs or has none."""
        if self.api_version is None or not self.base_url.endswith("/openai"):
            return self
        return replace(self, base_url=f"{self.base_url}/deployments/{quote(model, safe='')}")

    @property
    def kind(self) -> ServerKind | None:
        """The kind of server, if the URL shows it."""
        if self.is_openai:
            return "openai"
        if self.api_version or self.host.endswith(_AZURE_HOST_SUFFIXES):
            return "azure"
        return "gemini" if self.host == _GEMINI_HOST else None

    @property
    def root(self) -> str:
        """The URL prefix of the server's native endpoints."""
        return self.base_url.removesuffix("/api" if self.base_url.endswith("/api") else "/v1")

    @property
    def is_openai(self) -> bool:
        return f".{self.host}".endswith(f".{_OPENAI_HOST}")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def get_api_key(self, variable: str | None) -> str | None:
        """Return the API key in the environment variable `variable`. Only OpenAI has a default."""
        if variable is None and not self.is_openai:
            return None
        variable = variable or _OPENAI_KEY_VARIABLE
        if variable in _OPENAI_SECRET_VARIABLES and not self.is_openai:
            raise InputError(
                f"{variable} is sent only to {_OPENAI_HOST}. Put the key for {self.host} in "
                "another environment variable, and pass its name as --api-key-env."
            )
        api_key = os.environ.get(variable, "").strip()
        # Error messages omit `variable`, because users pass the key itself by mistake.
        variable_label = (
            variable if variable == _OPENAI_KEY_VARIABLE else "The variable named by --api-key-env"
        )
        if not api_key:
            raise InputError(
                f"{variable_label} is not set. Export it with the API key; --api-key-env takes "
                "the name of the variable, not its value."
            )
        if not re.fullmatch(r"[!-~]+", api_key):
            raise InputError(
                f"{variable_label} contains white space or a non-ASCII character. Export only the "
                "API key."
            )
        return api_key


def _get_default_path(host: str, api_version: str | None) -> str:
    if api_version and api_version[0].isdigit():
        return "/openai"
    if api_version or host.endswith(_AZURE_HOST_SUFFIXES):
        return "/openai/v1"
    return "/v1beta/openai" if host == _GEMINI_HOST else "/v1"

"""An HTTP client that is restricted to one server and maps failures to our errors."""

import json
from collections.abc import Mapping
from contextlib import suppress

import httpx2
import openai
from pydantic import AliasPath, BaseModel, Field, ValidationError

from yeasayer.backends.openai_api.address import ServerAddress
from yeasayer.backends.openai_api.rejections import describe_request_failure
from yeasayer.core.errors import InputError, ServerError

_CONNECT_TIMEOUT_SECONDS = 10.0
_QUOTA_ERROR_CODE = "insufficient_quota"
_RESUME_HINT = "Completed outputs are cached: repeat the command to resume."


class RequestRejectedError(InputError):
    """The server rejected the request, and an identical retry would fail too."""

    def __init__(self, message: str, reason: str = "", status: int = 0) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = status


class _InternalServerError(ServerError):
    """HTTP 500 or 501, which some servers return for an endpoint that they lack."""


class _ErrorBody(BaseModel):
    status: int = Field(ge=400, le=599, validation_alias=AliasPath("error", "code"))


class HttpClient:
    """Sends JSON to one server. The client retries 408, 409, 429, 5xx and lost connections."""

    def __init__(
        self,
        address: ServerAddress,
        api_key: str | None,
        *,
        timeout: float,
        retries: int,
        is_azure: bool = False,
    ) -> None:
        self.address = address
        self._api_key = api_key
        self._key_headers = _build_key_headers(api_key, is_azure)
        self._timeout = timeout
        # The first requests are GETs, and a mistyped address should fail within seconds.
        self._get_options: openai.RequestOptions = {"max_retries": min(retries, 2)}
        self._client = openai.OpenAI(
            base_url=address.base_url,
            # Any value keeps the client from reading OPENAI_API_KEY.
            api_key=api_key or "unused",
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_SECONDS)),
            max_retries=retries,
            default_query={"api-version": address.api_version} if address.api_version else None,
            http_client=self._create_http_client(),
        )

    def _create_http_client(self) -> httpx2.Client:
        address = self.address
        try:
            return openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not address.is_loopback,
                # trust_env=False bypasses proxies, but would also ignore SSL_CERT_FILE.
                verify=httpx2.create_ssl_context(),
                event_hooks={
                    "request": [] if address.is_openai else [self._replace_headers],
                    "response": [_apply_error_status, _forbid_retry_without_quota],
                },
            )
        except ImportError:
            raise InputError(
                "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names a SOCKS proxy, which needs another "
                "package: `pip install socksio`."
            ) from None

    def send_request[Response: BaseModel](
        self, url: str, response_model: type[Response], body: Mapping[str, object] | None = None
    ) -> Response:
        """POST `body` as JSON, or GET if it is None, and parse the response as `response_model`.

        Errors are not chained to the openai client's exceptions, which may contain the API key.
        """
        base_url = self.address.base_url
        try:
            if body is None:
                response = self._client.get(url, cast_to=httpx2.Response, options=self._get_options)
            else:
                response = self._client.post(url, cast_to=httpx2.Response, body=body)
            return response_model.model_validate_json(response.content)
        except openai.APIStatusError as error:
            failure = self._build_status_error(error.response)
        except openai.APITimeoutError:
            failure = ServerError(
                f"{base_url} timed out after {self._timeout:g} s on every attempt. If it is only "
                f"slow, lower --concurrency or raise --timeout. {_RESUME_HINT}"
            )
        except openai.APIConnectionError as error:
            failure = ServerError(
                f"Cannot connect to {base_url} ({self._sanitize_text(str(error.__cause__))}). "
                f"Check the URL in --server, and that the server is running. {_RESUME_HINT}"
            )
        except ValidationError:
            failure = RequestRejectedError(
                f"{url} did not return an OpenAI-compatible response: it sent "
                f"{self._sanitize_text(response.text)}. Check the URL in --server, which usually "
                "ends in /v1."
            )
        raise failure

    def send_optional_request[Response: BaseModel](
        self, url: str, response_model: type[Response], body: Mapping[str, object] | None = None
    ) -> Response | None:
        """Call `send_request`, and return None if the server lacks the endpoint."""
        try:
            return self.send_request(url, response_model, body)
        except RequestRejectedError, _InternalServerError:
            return None

    def _replace_headers(self, request: httpx2.Request) -> None:
        # The client adds whatever OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like hold.
        request.headers = httpx2.Headers(
            {
                "Host": request.url.netloc.decode(),
                "User-Agent": "yeasayer",
                "Accept": "application/json",
                "Content-Type": "application/json",
                "Content-Length": str(len(request.content)),
                **self._key_headers,
            }
        )

    def _build_status_error(self, response: httpx2.Response) -> InputError:
        status, reason = response.status_code, self._sanitize_text(response.text)
        prefix = f"{self.address.base_url} returned HTTP {status}"
        if status < 400:
            return RequestRejectedError(
                f"{prefix}, a redirect. Redirects are not followed, so that prompts and API keys "
                "reach only the given host. Pass the final URL as --server."
            )
        # HTTP 403 also stands for a moderated prompt and for a forbidden parameter.
        is_about_request = "logprobs" in reason.lower() or describe_request_failure(status, reason)
        if status == 401 or (status == 403 and not is_about_request):
            # These bodies quote the key, often partly masked, so it cannot be redacted.
            problem = (
                "It rejected the API key for this model"
                if self._api_key
                else f"It requires an API key ({reason})"
            )
            return RequestRejectedError(
                f"{prefix}. {problem}: put a valid key in an environment variable, and pass its "
                "name as --api-key-env."
            )
        if status == 429 and _QUOTA_ERROR_CODE in response.text:
            return InputError(
                f"{prefix}: the account's quota is exhausted. Add credit. {_RESUME_HINT}"
            )
        if status in (408, 409, 429) or status >= 500:
            error_class = _InternalServerError if status in (500, 501) else ServerError
            return error_class(
                f"{prefix} at {response.url.path} on every attempt: {reason}. Wait, or lower "
                f"--concurrency. {_RESUME_HINT}"
            )
        return RequestRejectedError(f"{prefix}: {reason}.", reason, status)

    def _sanitize_text(self, text: str) -> str:
        """Return `text` with the API key redacted, on one line, truncated to 400 characters."""
        if self._api_key:
            escaped = json.dumps(self._api_key)[1:-1]
            for encoded_key in (self._api_key, escaped, escaped.replace("/", r"\/")):
                text = text.replace(encoded_key, "[key]")
        return (
            "".join(
                character if character.isprintable() else " " for character in text[:400]
            ).strip()
            or "nothing"
        )


def _build_key_headers(api_key: str | None, is_azure: bool) -> dict[str, str]:
    if not api_key:
        return {}
    # Azure takes a Microsoft Entra token, which is a JWT, only as a bearer token.
    if is_azure and not (api_key.startswith("eyJ") and api_key.count(".") == 2):
        return {"api-key": api_key}
    return {"Authorization": f"Bearer {api_key}"}


def _apply_error_status(response: httpx2.Response) -> None:
    """Use `error.code` as the status: gateways send HTTP 200 before the provider has answered."""
    if response.status_code == 200 and b'"error"' in response.read():
        with suppress(ValidationError):
            response.status_code = _ErrorBody.model_validate_json(response.content).status


def _forbid_retry_without_quota(response: httpx2.Response) -> None:
    if response.status_code == 429 and _QUOTA_ERROR_CODE.encode() in response.read():
        response.headers["x-should-retry"] = "false"

"""What every request must pass, whatever its route."""

from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outbox.errors import InvalidInput, OutboxError
from outbox.settings import Settings
from outbox.web.problems import problem_for

MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 128
MAX_TARGET = 8 * 1024

_RESPONSE_HEADERS = (
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"frame-ancestors 'none'"),
)


class RequestChecks:
    """Checks a request's size, applies the path prefix, and adds security headers."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._prefix = unquote(urlsplit(settings.public_url or "").path).rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = dict(message["headers"])
                defaults = (header for header in _RESPONSE_HEADERS if header[0] not in given)
                message["headers"] = [*message["headers"], *defaults]
            await send(message)

        if self._prefix:
            scope = _under_prefix(scope, self._prefix)
        app = self._app
        try:
            _check_size(scope)
        except OutboxError as error:
            app = problem_for(error)
        return await app(scope, receive, send_with_headers)


def _under_prefix(scope: Scope, prefix: str) -> Scope:
    """A proxy may strip the prefix or pass it on, and an app may mount this one beneath it."""
    path, root = scope["path"], scope.get("root_path") or prefix
    inner = path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path
    return {**scope, "root_path": prefix, "path": prefix + (inner or "/")}


def _check_size(scope: Scope) -> None:
    headers = scope["headers"]
    if len(headers) > MAX_HEADERS:
        raise InvalidInput(f"the request has {len(headers):,} headers: the limit is {MAX_HEADERS}")
    if (size := sum(len(name) + len(value) for name, value in headers)) > MAX_HEADER_BYTES:
        raise InvalidInput(f"the headers have {size:,} bytes: the limit is {MAX_HEADER_BYTES:,}")
    if (size := len(scope["path"]) + len(scope["query_string"])) > MAX_TARGET:
        raise InvalidInput(f"the path and query have {size:,} bytes: the limit is {MAX_TARGET:,}")

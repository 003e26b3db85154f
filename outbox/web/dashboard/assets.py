"""The style sheets, the script and the icon, under URLs that change with their content."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
# The types are listed here because `mimetypes` depends on the host's registry.
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in _FOLDER.iterdir() if path.suffix in _TYPES}


@cache
def version(name: str) -> str:
    return hashlib.sha256(_files()[name]).hexdigest()[:12]


async def serve(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in _files():
        return Response("There is no such file.", 404, media_type="text/plain")
    # During an upgrade, an old server may be asked for a new server's version.
    current = request.query_params.get("v") == version(name)
    headers = {"Cache-Control": "public, max-age=31536000, immutable" if current else "no-store"}
    return Response(_files()[name], headers=headers, media_type=_TYPES[Path(name).suffix])

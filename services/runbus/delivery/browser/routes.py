"""The browser client, the chat widget and the playground, served as they stand in this folder."""

import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def public_routes() -> list[Route]:
    """Files that any site may load."""
    return [_file("/runbus.js", _FOLDER / "runbus.js"), *_files_in("runbus")]


def dev_routes() -> list[Route]:
    """Served under `runbus dev` only."""
    return [_file("/", _FOLDER / "playground.html"), *_files_in("playground")]


def _files_in(folder: str) -> list[Route]:
    return [
        _file(f"/{folder}/{each.name}", each) for each in (_FOLDER / folder).iterdir() if each.suffix in _MEDIA_TYPES
    ]


def _file(path: str, file: Path) -> Route:
    # The tag comes from the content, so all replicas agree on it. `no-cache` has browsers ask again after an upgrade.
    body = file.read_bytes()
    tag = f'"{hashlib.blake2b(body, digest_size=12).hexdigest()}"'
    headers = {"etag": tag, "cache-control": "no-cache", "x-content-type-options": "nosniff"}
    if file.suffix == ".html":
        headers["content-security-policy"] = _PAGE_POLICY

    async def serve(request: Request) -> Response:
        if tag in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(body, 200, headers, _MEDIA_TYPES[file.suffix])

    return Route(path, serve)

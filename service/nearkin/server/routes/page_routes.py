"""The routes of the web page and of the API documentation."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_WEB_DIRECTORY = Path(__file__).parents[2] / "web"
_BASE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
)
# Trusted Types make the browser reject any string as markup. Swagger UI needs that to render Markdown.
_PAGE_POLICY = _BASE_POLICY + "img-src 'self' blob:; require-trusted-types-for 'script'; trusted-types 'none'"
_DOCS_POLICY = _BASE_POLICY + "img-src 'self' blob: data:"
# Browsers revalidate each file, so that they never mix modules of two releases.
_NO_CACHE = {"Cache-Control": "no-cache"}


class _RevalidatedFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_NO_CACHE)
        return response


def mount_page(app: FastAPI) -> None:
    """Add the routes of the page, of /docs and of their static files."""
    for path, file_name, policy in (
        ("/", "index.html", _PAGE_POLICY),
        ("/docs", "docs.html", _DOCS_POLICY),
        ("/favicon.ico", "static/icon.svg", _PAGE_POLICY),
    ):
        endpoint = _make_file_endpoint(_WEB_DIRECTORY / file_name, policy)
        app.add_api_route(path, endpoint, methods=["GET", "HEAD"], include_in_schema=False)
    app.mount("/static/swagger", _RevalidatedFiles(packages=[("fastapi_offline", "static")]))
    app.mount("/static", _RevalidatedFiles(directory=_WEB_DIRECTORY / "static"))


def _make_file_endpoint(path: Path, policy: str) -> Callable[[], Awaitable[Response]]:
    headers = {"Content-Security-Policy": policy, "Referrer-Policy": "same-origin", **_NO_CACHE}

    async def send_file() -> Response:
        return FileResponse(path, headers=headers)

    return send_file

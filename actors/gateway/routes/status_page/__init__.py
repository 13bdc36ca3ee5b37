"""The status page: one document, with its style and script inside. It holds no data, but asks for that as it runs."""

import base64
import hashlib
from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from shoal.actors.gateway.auth import Auth
from shoal.api.errors import ApiError


class StatusPage:
    """The handler of /admin/ui."""

    def __init__(self, auth: Auth) -> None:
        document, style, script = (
            resources.files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        self._auth = auth
        self._document = document.replace("<style>", f"<style>{style}").replace('"module">', f'"module">{script}')
        policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        policy += "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        self._headers = {"Content-Security-Policy": policy, "Cache-Control": "no-store"}

    async def show(self, request: Request) -> Response:
        """Returns the page. A browser sends no key for a page, so the 401 has the page too, which asks for it."""
        try:
            self._auth.authorize_operator(request.headers)
        except ApiError as error:
            if error.status != 401:
                raise
            return HTMLResponse(self._document, 401, self._headers | {"WWW-Authenticate": "Bearer"})
        return HTMLResponse(self._document, headers=self._headers)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

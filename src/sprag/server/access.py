"""Who may ask: the right Host, no foreign Origin, and the token. All three are checked before a body is read."""

import hmac
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from sprag.errors import Conflict, RunBusy, SpragError, UsageError
from sprag.util.text import valid
from sprag.workers.queue import QueueFull

MAX_BODY = 1_000_000
LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Nothing that a model or a tool wrote can load a script, or an image from elsewhere.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_STATUSES = {QueueFull: 429, Conflict: 409, RunBusy: 409, UsageError: 422}

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def _refusal(status: int, detail: str, **headers: str) -> Response:
    return JSONResponse(
        {"detail": valid(detail)}, status, {name.replace("_", "-"): value for name, value in headers.items()}
    )


@dataclass(frozen=True)
class AccessCheck:
    token: str
    hosts: Sequence[str]

    def router(self, *, token: bool = True, max_body: int = MAX_BODY) -> APIRouter:
        access = self

        class Closed(APIRoute):
            def get_route_handler(self) -> Handler:
                handle = super().get_route_handler()

                async def checked(request: Request) -> Response:
                    response = access.objection(request, token) or await _answered(handle, request)
                    response.headers.update(_HEADERS)
                    return response

                return checked

        # The dependency only puts the scheme in the OpenAPI document.
        described = [Depends(HTTPBearer(auto_error=False))] if token else []
        return APIRouter(route_class=Closed, dependencies=described, max_body_size=max_body)

    def objection(self, request: Request, needs_token: bool) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname
        except ValueError:
            name = None
        if name not in (*LOOPBACK, *(allowed.lower() for allowed in self.hosts)):
            return _refusal(403, "This server doesn't answer to that Host. Add it with --allow-host.")
        if origin is not None and origin.lower().partition("://")[2] != host:
            return _refusal(403, "Requests from other origins are refused.")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if needs_token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode())
        ):
            return _refusal(401, "Send the token as `Authorization: Bearer TOKEN`.", WWW_Authenticate="Bearer")
        return None


async def _answered(handle: Handler, request: Request) -> Response:
    try:
        return await handle(request)
    except RequestValidationError as error:
        # FastAPI's own answer repeats the input, which may not be valid JSON or Unicode.
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:10])
        return _refusal(422, "; ".join(problems))
    except SpragError as error:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 409)
        return _refusal(status, str(error), **({"Retry_After": "5"} if status == 429 else {}))

"""How a request ends without its answer."""

import json
import logging
from typing import Any

from fastapi import Response
from starlette.exceptions import HTTPException

from msa_jax.serving.openai.exchange import error_body

CLIENT_LEFT = 499
"""nginx's status for that. It is only logged, since nobody is there to read it."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, cause: str | Exception) -> None:
        super().__init__(str(cause))
        self.status = status
        self.body = error_body(cause, status)

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(500, "the server failed; see its log")


def json_response(content: dict[str, Any], status: int = 200, headers: Any = None) -> Response:
    # In ASCII, since an error may quote a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(content), status, headers, "application/json")

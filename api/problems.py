"""Errors that are sent as problem documents (RFC 9457). Their codes and titles are public."""

from http import HTTPStatus
from typing import Self

import msgspec
from flask import Response

INVALID_DEVICE_ID_TITLE = "Некорректный идентификатор устройства"


class ProblemError(Exception):
    """`reason` is logged, and is never sent to the caller."""

    def __init__(
        self, *, status: int, code: str, title: str, reason: str = "", headers: dict[str, str] | None = None
    ) -> None:
        self.status = status
        self.code = code
        self.title = title
        self.reason = reason
        self.headers = headers or {}

    @property
    def is_server_error(self) -> bool:
        return self.status >= HTTPStatus.INTERNAL_SERVER_ERROR

    @classmethod
    def from_http_status(cls, status: int, phrase: str) -> Self:
        # The phrase of 413 differs between libraries and versions.
        code = "payload-too-large" if status == HTTPStatus.CONTENT_TOO_LARGE else phrase.lower().replace(" ", "-")
        return cls(status=status, code=code, title=phrase)

    def build_response(self, trace_id: str) -> Response:
        body = {"status": self.status, "code": self.code, "title": self.title, "traceId": trace_id}
        return Response(msgspec.json.encode(body), self.status, self.headers, content_type="application/problem+json")


class ValidationError(ProblemError):
    def __init__(self, title: str) -> None:
        super().__init__(status=HTTPStatus.BAD_REQUEST, code="VALIDATION_FAILED", title=title)


class UnauthenticatedError(ProblemError):
    def __init__(self, reason: str, *, has_token: bool = True) -> None:
        """As RFC 6750 defines, the challenge has no error code if the request had no bearer token."""
        super().__init__(
            status=HTTPStatus.UNAUTHORIZED,
            code="unauthenticated",
            title="Требуется аутентификация сервиса",
            reason=reason,
            headers={"WWW-Authenticate": 'Bearer error="invalid_token"' if has_token else "Bearer"},
        )


class ForbiddenError(ProblemError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            status=HTTPStatus.FORBIDDEN,
            code="forbidden",
            title="Недостаточно прав",
            reason=reason,
            headers={"WWW-Authenticate": 'Bearer error="insufficient_scope"'},
        )


class InternalError(ProblemError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            status=HTTPStatus.INTERNAL_SERVER_ERROR, code="internal", title="Внутренняя ошибка", reason=reason
        )


class UnavailableError(ProblemError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            status=HTTPStatus.SERVICE_UNAVAILABLE,
            code="unavailable",
            title="Сервис временно недоступен",
            reason=reason,
            headers={"Retry-After": "1"},
        )

"""The link endpoint in FastAPI and asyncpg. Like user-activity, it caches tokens, logs and records metrics."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import jwt
import msgspec
from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import Counter, Histogram

from benchmarks.peers.asyncpg_pool import create_pool
from benchmarks.peers.link_lookup import SELECT_SIGN_INS_SQL_TEMPLATE, build_device_link, is_client_authorized
from runtime.telemetry.logs import log_event
from runtime.telemetry.tracing import get_trace_id, parse_traceparent, start_spans
from sessions.guids import parse_guid
from sessions.queries import build_link_response

POOL_SIZE = 8
TOKEN_CACHE_SIZE = 1024

_SELECT_SIGN_INS_SQL = SELECT_SIGN_INS_SQL_TEMPLATE.format(anonymous_id="$1")

jwks_client = jwt.PyJWKClient(os.environ["UA_JWT_JWKS_URL"])
lookup_counter = Counter("lookups", "Lookups by result", ["result"])
counters_by_result = {result: lookup_counter.labels(result) for result in ("linked", "not_linked")}
latency_histogram = Histogram("lookup_seconds", "Duration of a lookup")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with create_pool(POOL_SIZE) as pool:
        app.state.pool = pool
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/readyz")
def get_readiness() -> str:
    return ""


@app.get("/api/internal/user-activity/sessions/{raw_anonymous_id}/link")
async def get_link(raw_anonymous_id: str, request: Request) -> Response:
    started_at = time.perf_counter()
    with start_spans("GET link", [parse_traceparent(request.headers.get("traceparent"))]) as (traceparent,):
        claims = _verify_token(request.headers["authorization"])
        anonymous_id = parse_guid(raw_anonymous_id)
        requested_user_id = parse_guid(request.query_params.get("userId"))
        is_expired = claims["exp"] < time.time()  # A token can expire while it is cached.
        if is_expired or not is_client_authorized(claims) or anonymous_id is None:
            raise HTTPException(HTTPStatus.FORBIDDEN)
        link = build_device_link(await app.state.pool.fetch(_SELECT_SIGN_INS_SQL, anonymous_id))
        body = build_link_response(anonymous_id, link, requested_user_id)
        log_event("info", "session-link resolved", **body, trace_id=get_trace_id(traceparent))
    counters_by_result["linked" if link.user_id else "not_linked"].inc()
    latency_histogram.observe(time.perf_counter() - started_at)
    return Response(msgspec.json.encode(body), media_type="application/json")


@lru_cache(maxsize=TOKEN_CACHE_SIZE)
def _verify_token(authorization_header: str) -> dict[str, Any]:
    token = authorization_header.removeprefix("Bearer ")
    return jwt.decode(
        token,
        jwks_client.get_signing_key_from_jwt(token),
        algorithms=["RS256"],
        issuer=os.environ["UA_JWT_ISSUER"],
        audience=os.environ["UA_JWT_AUDIENCE"],
    )

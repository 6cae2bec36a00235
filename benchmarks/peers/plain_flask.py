"""The link endpoint in conventional Flask and SQLAlchemy. It verifies every token, and writes no log entries."""

import os
from http import HTTPStatus
from uuid import UUID

import jwt
from flask import Flask, abort, request
from sqlalchemy import create_engine, make_url, text

from benchmarks.peers.link_lookup import SELECT_SIGN_INS_SQL_TEMPLATE, build_device_link, is_client_authorized
from sessions.guids import parse_guid
from sessions.queries import build_link_response

_SELECT_SIGN_INS = text(SELECT_SIGN_INS_SQL_TEMPLATE.format(anonymous_id=":anonymous_id"))

database_url = make_url(os.environ["UA_DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = create_engine(database_url, isolation_level="AUTOCOMMIT")
jwks_client = jwt.PyJWKClient(os.environ["UA_JWT_JWKS_URL"], cache_keys=True)
app = Flask(__name__)


@app.get("/readyz")
def get_readiness() -> str:
    return ""


@app.get("/api/internal/user-activity/sessions/<uuid:anonymous_id>/link")
def get_link(anonymous_id: UUID) -> dict[str, object]:
    token = request.headers["Authorization"].removeprefix("Bearer ")
    claims = jwt.decode(
        token,
        jwks_client.get_signing_key_from_jwt(token),
        algorithms=["RS256"],
        issuer=os.environ["UA_JWT_ISSUER"],
        audience=os.environ["UA_JWT_AUDIENCE"],
    )
    if not is_client_authorized(claims):
        abort(HTTPStatus.FORBIDDEN)
    with engine.connect() as connection:
        rows = connection.execute(_SELECT_SIGN_INS, {"anonymous_id": anonymous_id}).mappings().all()
    return build_link_response(str(anonymous_id), build_device_link(rows), parse_guid(request.args.get("userId")))

"""Validation of HTTP responses against an OpenAPI document."""

import jsonschema
import openapi_spec_validator


def assert_response_matches_schema(document, operation, response):
    """Assert that `operation` documents the status, headers and body of `response`, and that `document` is valid."""
    openapi_spec_validator.validate(document)
    response_spec = operation["responses"][str(response.status_code)]
    if reference := response_spec.get("$ref"):
        response_spec = document["components"]["responses"][reference.rpartition("/")[2]]
    for header_name, header_spec in response_spec.get("headers", {}).items():
        assert header_name in response.headers or not header_spec.get("required")
    if "content" not in response_spec:
        assert response.content == b""
        return
    schema = response_spec["content"][response.headers["Content-Type"]]["schema"]
    strict_schema = schema | {"components": document["components"], "unevaluatedProperties": False}
    jsonschema.validate(response.json(), strict_schema, format_checker=jsonschema.FormatChecker())

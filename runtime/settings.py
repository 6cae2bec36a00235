"""Settings from the environment.

A field's name is public: `database_url` is read from `UA_DATABASE_URL`, or from the file that
`UA_DATABASE_URL_FILE` names.
"""

import os
from enum import EnumType
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from runtime.errors import ConfigurationError

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1, le=10_000_000)]
Months = Annotated[int, msgspec.Meta(ge=1, le=1200)]
HttpUrl = Annotated[str, msgspec.Meta(pattern=r"^https?://[^\s/]\S*$")]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # The fields contain secrets.


class DatabaseSettings(Settings, frozen=True, kw_only=True):
    database_url: str

    def __post_init__(self) -> None:
        try:
            conninfo_to_dict(self.database_url)
        except ProgrammingError, UnicodeError:  # libpq's message can contain the password.
            raise ConfigurationError(
                "UA_DATABASE_URL is not valid: write postgresql://user:password@host:port/database, "
                "with libpq parameters only and special characters percent-encoded"
            ) from None


class ProcessSettings(DatabaseSettings, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Port


def load_settings[S: Settings](settings_class: type[S]) -> S:
    """Read the fields of `settings_class`. Raises `ConfigurationError` with the name of a missing or invalid one."""
    values = {}
    for field in msgspec.structs.fields(settings_class):
        name = f"UA_{field.name.upper()}"
        if text := _read_environment_value(name):
            values[field.name] = _convert_value(name, text, field.type)
        elif field.required:
            raise ConfigurationError(f"{name} is required")
    return settings_class(**values)


def parse_csv(text: str) -> list[str]:
    """Return the non-empty items of a comma-separated setting."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _read_environment_value(name: str) -> str:
    path = os.environ.get(f"{name}_FILE")
    if not path:
        return os.environ.get(name, "").strip()
    if os.environ.get(name):
        raise ConfigurationError(f"{name} and {name}_FILE are both set: keep one")
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"{name}_FILE cannot be read: {error}") from None


def _convert_value(name: str, text: str, field_type: Any) -> Any:
    try:
        return msgspec.convert(text, field_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        choices = _get_choices(field_type)
        explanation = f"use one of {', '.join(choices)}" if choices else str(error)
        raise ConfigurationError(f"{name} is not valid: {explanation}") from None


def _get_choices(field_type: Any) -> list[str]:
    if isinstance(field_type, EnumType):
        return list(field_type)
    return list(get_args(field_type)) if get_origin(field_type) is Literal else []

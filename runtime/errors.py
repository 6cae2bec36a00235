"""Errors that are reported to the operator, and the formatting of any error for a log or a terminal."""

import psycopg

MAX_ERROR_LENGTH = 1000

# Messages of these SQLSTATE classes can contain row data: data exceptions (22) and errors raised by a trigger (P0).
_SENSITIVE_SQLSTATE_PREFIXES = ("22", "P0")


class CommandError(Exception):
    """A failure whose message is complete, so that it is printed without a type name or a traceback."""

    exit_code = 1


class ConfigurationError(CommandError):
    """An argument or a setting is missing or invalid."""

    exit_code = 2


def format_error(error: BaseException) -> str:
    """Return one line that is safe to log.

    PostgreSQL's DETAIL field is omitted, because it can contain a row with a user agent and an IP address.
    """
    type_name = type(error).__name__
    if isinstance(error, psycopg.Error) and error.sqlstate:
        may_contain_row_data = error.sqlstate.startswith(_SENSITIVE_SQLSTATE_PREFIXES)
        message = "see the PostgreSQL log" if may_contain_row_data else error.diag.message_primary
        text = f"{type_name} ({error.sqlstate}): {message}"
    elif isinstance(error, CommandError) or type_name in str(error):
        text = str(error)
    else:
        text = f"{type_name}: {error}"
    single_line = " ".join(text.split())
    return single_line.encode(errors="backslashreplace").decode()[:MAX_ERROR_LENGTH]

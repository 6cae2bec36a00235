"""SQLAlchemy Core statements, compiled once at import and executed on psycopg connections."""

from collections.abc import Iterable
from typing import Any, override

import msgspec
from psycopg import Cursor
from psycopg.rows import TupleRow, dict_row
from sqlalchemy import (
    ARRAY,
    BindParameter,
    ClauseElement,
    Column,
    ColumnElement,
    Delete,
    Integer,
    Select,
    Text,
    Uuid,
    any_,
    bindparam,
    cast,
    column,
    delete,
    func,
    literal,
    literal_column,
    select,
)
from sqlalchemy.dialects.postgresql import INTERVAL, JSON, array
from sqlalchemy.dialects.postgresql.psycopg import PGCompiler_psycopg, PGDialect_psycopg
from sqlalchemy.sql.selectable import TableValuedAlias

from sql.connection import Connection


class _Compiler(PGCompiler_psycopg):
    """Renders constants inline, so that the planner can match them to the predicates of partial indexes."""

    @override
    def visit_bindparam(self, bindparam: BindParameter[Any], **options: Any) -> Any:  # type: ignore[override]
        options["literal_binds"] = not bindparam.required
        return super().visit_bindparam(bindparam, **options)  # type: ignore[no-untyped-call]


_DIALECT = PGDialect_psycopg()  # type: ignore[no-untyped-call]

ROW_ADDRESS: ColumnElement[Any] = literal_column("ctid")


class Statement:
    """A compiled statement. Each `bindparam` without a value is a keyword argument of the methods below."""

    def __init__(self, clause: ClauseElement) -> None:
        self.sql = str(_Compiler(_DIALECT, clause))

    def execute(self, connection: Connection, **parameters: object) -> Cursor[TupleRow]:
        return connection.execute(self.sql, parameters, binary=True)

    def fetch_value(self, connection: Connection, **parameters: object) -> Any:
        """Return the first column of the first row, which must exist."""
        return self.execute(connection, **parameters).fetchall()[0][0]

    def fetch_column(self, connection: Connection, **parameters: object) -> list[Any]:
        return [row[0] for row in self.execute(connection, **parameters).fetchall()]

    def fetch_dicts(self, connection: Connection, **parameters: object) -> list[dict[str, Any]]:
        return connection.cursor(row_factory=dict_row, binary=True).execute(self.sql, parameters).fetchall()


def cast_to_text(expression: ColumnElement[Any]) -> ColumnElement[str]:
    """Guids are strings in this codebase, and psycopg loads text much faster than `uuid.UUID` objects."""
    return cast(expression, Text)


def equals_any(expression: ColumnElement[Any], parameter_name: str) -> ColumnElement[bool]:
    """`IN`, with one array parameter for any number of values."""
    return expression == any_(bindparam(parameter_name, type_=ARRAY(expression.type)))


def match_by_index(indexed_column: ColumnElement[Any], value: ColumnElement[Any]) -> ColumnElement[bool]:
    """A join condition that only an index probe can serve: `indexed_column = ANY(ARRAY[value])`.

    With a plain `=`, a planner whose statistics say that the table is empty can scan all of it.
    """
    return indexed_column == any_(array([value]))


def match_row_addresses(rows: Select[Any]) -> ColumnElement[bool]:
    """A condition for the rows whose `ROW_ADDRESS` `rows` selects. Unlike a join on a key, it has only one plan."""
    return any_(func.array(rows.correlate(None).scalar_subquery())) == ROW_ADDRESS


def define_json_rows(parameter_name: str, columns: Iterable[ColumnElement[Any]]) -> TableValuedAlias:
    """A row source for a parameter from `encode_json_rows`, with the names and types of `columns`."""
    typed_columns = [column(str(source.key), source.type) for source in columns]
    rows = func.json_to_recordset(bindparam(parameter_name, type_=JSON))
    return rows.table_valued(*typed_columns).render_derived(parameter_name, with_types=True)


def define_guid_rows(*column_names: str) -> TableValuedAlias:
    """A row source with Guid columns. The values of `name` are the parameter `names`, from `format_array`."""
    rows = func.unnest(*(bindparam(f"{name}s", type_=ARRAY(Uuid)) for name in column_names))
    return rows.table_valued(*(column(name, Uuid) for name in column_names)).render_derived("requested")


def get_time_ago(unit: str, parameter_name: str) -> ColumnElement[Any]:
    """The transaction's start time minus the parameter's value in `unit`, such as "day"."""
    return func.now() - bindparam(parameter_name, type_=Integer) * cast(literal(f"1 {unit}"), INTERVAL)


def build_batch_delete(timestamp_column: Column[Any], cutoff: ColumnElement[Any], max_rows: int) -> Delete:
    """Delete the oldest rows whose indexed `timestamp_column` is before `cutoff`, skipping locked rows."""
    expired_rows = (
        select(ROW_ADDRESS)
        .where(timestamp_column < cutoff)
        .order_by(timestamp_column)
        .limit(max_rows)
        .with_for_update(skip_locked=True)
    )
    return delete(timestamp_column.table).where(match_row_addresses(expired_rows))


def encode_json_rows(rows: object) -> str:
    return msgspec.json.encode(rows).decode()


def format_array(values: Iterable[str]) -> str:
    """Return an array literal of validated Guids or integers. This is much faster than psycopg's list adapter."""
    return "{" + ",".join(values) + "}"

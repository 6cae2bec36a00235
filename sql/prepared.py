"""Statements whose plan the server caches, for requests on which planning would take longer than execution.

psycopg's prepared statements fail behind a transaction pooler, which can use another server connection for each
transaction. These are prepared on any server connection that lacks them, and are named by a hash of their text.
"""

import hashlib
import re
from contextlib import suppress

from psycopg.errors import InvalidSqlStatementName
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow
from sqlalchemy import ClauseElement

from sql.connection import Connection
from sql.statements import Statement

_SETTINGS_SQL = """
SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
SET LOCAL jit = off; SET LOCAL statement_timeout = {statement_timeout_ms:.0f};
"""
_PREPARE_IF_MISSING_SQL = """
DO $block$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_prepared_statements WHERE name = '{name}') THEN
        EXECUTE $statement$ PREPARE {name} AS {sql} $statement$;
    END IF;
END $block$;
"""
_PLACEHOLDER_PATTERN = re.compile(r"%\(\w+\)s")


class PreparedStatement:
    def __init__(self, clause: ClauseElement) -> None:
        sql = Statement(clause).sql
        placeholders = list(dict.fromkeys(_PLACEHOLDER_PATTERN.findall(sql)))
        numbered_sql = _PLACEHOLDER_PATTERN.sub(lambda match: f"${placeholders.index(match[0]) + 1}", sql)
        self._name = "user_activity_" + hashlib.sha256(numbered_sql.encode()).hexdigest()[:16]
        self._prepare_sql = _PREPARE_IF_MISSING_SQL.format(name=self._name, sql=numbered_sql)
        self._execute_sql = (
            f"EXECUTE {self._name}({', '.join(placeholders)})" if placeholders else f"EXECUTE {self._name}"
        )

    def fetch_rows(
        self, connection: Connection, *, lock_timeout_seconds: float = 0, **parameters: object
    ) -> list[TupleRow]:
        """Send the statement and its settings in one round trip. In autocommit mode they form one transaction."""
        settings_sql = _SETTINGS_SQL.format(statement_timeout_ms=connection.statement_timeout_ms)
        if lock_timeout_seconds:
            settings_sql += f"SET LOCAL lock_timeout = {lock_timeout_seconds * 1000:.0f};"
        is_in_transaction = connection.pgconn.transaction_status != TransactionStatus.IDLE
        # `InvalidSqlStatementName` would abort an open transaction.
        if self._name in connection.prepared_names and not is_in_transaction:
            with suppress(InvalidSqlStatementName):  # A pooler has switched to a server connection that lacks it.
                return connection.execute_on_primary(settings_sql + self._execute_sql, parameters).fetchall()
        cursor = connection.execute_on_primary(settings_sql + self._prepare_sql + self._execute_sql, parameters)
        connection.prepared_names |= {self._name}
        if is_in_transaction:  # The transaction's later statements need custom plans.
            connection.execute("SET LOCAL plan_cache_mode = DEFAULT")
        return cursor.fetchall()

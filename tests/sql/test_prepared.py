"""A prepared statement inside an open transaction."""

from sqlalchemy import literal, select

from sql.prepared import PreparedStatement

SELECT_ONE = PreparedStatement(select(literal(1)))


def test_prepared_statement_leaves_later_statements_with_custom_plans(db):
    with db.database.begin_transaction() as connection:
        SELECT_ONE.fetch_rows(connection)

        assert connection.execute("SHOW plan_cache_mode").fetchone() == ("auto",)


def test_statement_is_prepared_again_in_transaction_on_server_connection_that_lacks_it(db):
    with db.database.begin_transaction() as connection:
        SELECT_ONE.fetch_rows(connection)
        connection.execute("DEALLOCATE ALL")

        assert SELECT_ONE.fetch_rows(connection) == [(1,)]

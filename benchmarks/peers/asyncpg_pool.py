"""The asyncpg connection pool of the FastAPI and FastStream peers."""

import os

import asyncpg


def create_pool(connection_count: int) -> asyncpg.Pool:
    """Return a pool for `UA_DATABASE_URL`. Await it, or use it as an asynchronous context manager."""
    return asyncpg.create_pool(
        os.environ["UA_DATABASE_URL"], min_size=connection_count, max_size=connection_count, reset=_skip_reset
    )


async def _skip_reset(connection: asyncpg.Connection) -> None:
    """Replaces asyncpg's default reset, which costs one round trip each time that a connection is released."""

"""Temporary PostgreSQL servers: a primary, and an asynchronous standby that can lag and be promoted."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg.sql import SQL, Identifier

from runtime.errors import CommandError
from scripts.stack.child import ChildProcess, reserve_free_port, wait_until
from scripts.stack.programs import find_postgres_bin_directory

# There is no replication slot, so the primary must keep the log that the standby has not received at a restart.
_REPLICATION_CONFIG = {"wal_keep_size": "512MB", "wal_retrieve_retry_interval": "200ms"}


def prepare_unprivileged_directory(data_directory: Path) -> dict[str, Any]:
    """Create `data_directory`, and return the `subprocess` options that run a server in it.

    PostgreSQL and PgBouncer do not run as root, so for root the directory and the server belong to `nobody`.
    """
    data_directory.mkdir(mode=0o700)
    if os.geteuid() != 0:
        return {"cwd": data_directory}
    nobody = pwd.getpwnam("nobody")
    os.chown(data_directory, nobody.pw_uid, nobody.pw_gid)
    data_directory.parent.chmod(0o711)
    return {"cwd": data_directory, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class _PostgresProcess(ChildProcess):
    # SIGINT requests a fast shutdown. SIGKILL would leak the server's shared memory.
    stop_signal = signal.SIGINT
    abort_signal = signal.SIGINT

    def __init__(self, data_directory: Path, *, port: int, password: str, config: Mapping[str, str]) -> None:
        """Create `data_directory`. The subclass creates the cluster in its subdirectory `data`."""
        self.bin_directory = find_postgres_bin_directory()
        self.data_directory = data_directory
        self.port = port
        self.password = password
        self.config = config
        self.url = _build_url(password, port)

        popen_options = prepare_unprivileged_directory(data_directory)
        popen_options["env"] = {"PATH": os.defpath, "LC_ALL": "C"}
        parameters = {"listen_addresses": "127.0.0.1", "port": str(port), "unix_socket_directories": "", **config}
        command = [str(self.bin_directory / "postgres"), "-Ddata"]
        command.extend(f"--{name}={value}" for name, value in parameters.items())
        super().__init__("PostgreSQL", command, data_directory / "postgres.log", **popen_options)

    def is_ready(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True

    def fetch_value(self, statement: str, *parameters: object) -> Any:
        """Return the first column of the first row, from a new connection to the database `postgres`."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            return connection.execute(statement, parameters).fetchall()[0][0]

    def set_parameter(self, name: str, value: str) -> None:
        """Change a server parameter. The server applies it shortly after this call returns."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(SQL("ALTER SYSTEM SET {} = {}").format(Identifier(name), value))
            connection.execute("SELECT pg_reload_conf()")

    def _run_program(self, name: str, *arguments: str) -> None:
        command = [str(self.bin_directory / name), "--pgdata=data", "--no-sync", *arguments]
        completed_process = subprocess.run(command, capture_output=True, text=True, **self._popen_options)
        if completed_process.returncode != 0:
            raise CommandError(f"{name} failed: {completed_process.stderr}")


class PostgresServer(_PostgresProcess):
    def __init__(self, data_directory: Path, **config: str) -> None:
        """Create `data_directory` and initialize a cluster in it. `config` sets server parameters."""
        super().__init__(data_directory, port=reserve_free_port(), password=secrets.token_hex(12), config=config)
        password_path = data_directory / "password"
        password_path.write_text(self.password)
        password_path.chmod(0o644)  # `nobody` reads it. The directory's mode excludes other users.
        self._run_program(
            "initdb", "--username=postgres", "--encoding=UTF8", "--auth=scram-sha-256", f"--pwfile={password_path.name}"
        )


class PostgresStandby(_PostgresProcess):
    def __init__(self, data_directory: Path, primary: PostgresServer | PostgresStandby, port: int = 0) -> None:
        """Copy `primary`, which must be ready, into `data_directory`. The default `port` is a free one."""
        port = port or reserve_free_port()
        super().__init__(data_directory, port=port, password=primary.password, config=primary.config)
        self._primary = primary
        self._run_program(
            "pg_basebackup", f"--dbname={primary.url}", "--write-recovery-conf", "--checkpoint=fast", "--no-manifest"
        )

    def wait_until_replicated(self) -> None:
        """Wait until this server has replayed everything that the primary has committed so far."""
        primary_lsn = self._primary.fetch_value("SELECT pg_current_wal_flush_lsn()")
        wait_until(
            f"the standby to replay the log up to {primary_lsn}",
            lambda: self.fetch_value("SELECT pg_last_wal_replay_lsn() >= %s", primary_lsn),
        )

    def stop_replication(self) -> None:
        """Catch up, and then stop receiving the log. A promotion loses every commit that follows this call."""
        self.wait_until_replicated()
        self.set_parameter("primary_conninfo", "")
        wait_until(
            "the WAL receiver to exit", lambda: self.fetch_value("SELECT count(*) = 0 FROM pg_stat_wal_receiver")
        )

    def promote_to_primary(self) -> None:
        if not self.fetch_value("SELECT pg_promote()"):
            raise CommandError(f"the standby on port {self.port} was not promoted within 60 s")


class ReplicatedPostgres:
    """A primary and an asynchronous standby, which run for the duration of a `with` block. `url` names both hosts."""

    def __init__(self, data_directory: Path, **config: str) -> None:
        self.primary: PostgresServer | PostgresStandby = PostgresServer(data_directory, **_REPLICATION_CONFIG | config)
        self._standby_directory = data_directory.with_name(f"{data_directory.name}-standby")
        self._standby_port = reserve_free_port()
        self.url = _build_url(self.primary.password, self.primary.port, self._standby_port)

    def __enter__(self) -> Self:
        with ExitStack() as self._exit_stack:
            self._exit_stack.enter_context(self.primary).wait_until_ready()
            self.rebuild_standby()
            self._exit_stack = self._exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def wait_until_ready(self) -> Self:
        self.primary.wait_until_ready()
        self.standby.wait_until_ready()
        return self

    def fail_over(self) -> None:
        """Crash the primary and promote the standby. There is no standby until `rebuild_standby` is called."""
        self.primary.stop(signal.SIGQUIT)
        self.standby.promote_to_primary()
        self._standby_directory, self._standby_port = self.primary.data_directory, self.primary.port
        self.primary = self.standby

    def rebuild_standby(self) -> None:
        """Start a new standby on the port of `url` that the primary does not use."""
        shutil.rmtree(self._standby_directory, ignore_errors=True)
        self.standby = PostgresStandby(self._standby_directory, self.primary, self._standby_port)
        self._exit_stack.enter_context(self.standby).wait_until_ready()


def _build_url(password: str, *ports: int) -> str:
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgresql://postgres:{password}@{hosts}/postgres"

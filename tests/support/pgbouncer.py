"""PgBouncer in front of a test database."""

from urllib.parse import urlsplit

import psycopg

from scripts.stack.child import ChildProcess, reserve_free_port
from scripts.stack.postgres import prepare_unprivileged_directory

_CONFIG_TEMPLATE = """
[databases]
* = host={server.hostname} port={server.port} user={server.username} password={server.password}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {listen_port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
min_pool_size = 4
server_round_robin = 1
"""


class PgBouncer(ChildProcess):
    """Pools transactions over its server connections in round-robin order, so that session state is lost."""

    def __init__(self, work_directory, database_url):
        server = urlsplit(database_url)
        listen_port = reserve_free_port()
        self.url = f"postgresql://{server.username}@127.0.0.1:{listen_port}{server.path}"
        popen_options = prepare_unprivileged_directory(work_directory)
        config_path = work_directory / "pgbouncer.ini"
        config_path.write_text(_CONFIG_TEMPLATE.format(server=server, listen_port=listen_port))
        command = ["/usr/sbin/pgbouncer", config_path]
        super().__init__("PgBouncer", command, work_directory / "pgbouncer.log", **popen_options)

    def is_ready(self):
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True

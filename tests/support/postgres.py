"""A per-test PostgreSQL server on loopback.

with Postgres() as postgres:
    url = postgres.create_database()
    postgres.stop()     # simulates a crash; `start()` restarts on the same port
"""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.processes import Process, find_free_port, find_program
from tests.support.waiting import wait_until

_PGBOUNCER_CONFIG = """
[databases]
* = host=127.0.0.1 port={}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {}
unix_socket_dir =
auth_type = plain
auth_file = users.txt
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


class Postgres:
    # A marker that must not appear in any output of the code under test.
    password = "marker-database-password"

    def __init__(self):
        self.port = find_free_port()
        self.process = None
        self._database_numbers = itertools.count()
        # PostgreSQL does not run as root. Popen's `user` would need a full fork, which can crash
        # while gRPC's threads are running.
        self._setpriv_prefix = (
            [find_program("setpriv"), "--reuid=nobody"] if os.geteuid() == 0 else []
        )

    def __enter__(self):
        initdb = find_program("initdb")
        # Not pytest's `tmp_path`, which the user `nobody` cannot access.
        self._directory = Path(tempfile.mkdtemp(prefix="postgres-"))
        try:
            (self._directory / "password").write_text(self.password)
            if self._setpriv_prefix:
                shutil.chown(self._directory, "nobody")
            options = ["--username=mesh", "--pwfile=password", "--auth=password", "--no-sync"]
            subprocess.run(
                [*self._setpriv_prefix, initdb, "data", "--encoding=UTF8", "--no-locale", *options],
                cwd=self._directory,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def get_url(self, database="postgres"):
        return f"postgresql://mesh:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Creates an empty database, and returns its URL."""
        name = f"mesh_{next(self._database_numbers)}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def configure(self, **settings):
        """Applies settings that need no restart, and waits until new sessions have them."""

        def get_setting(name):
            with psycopg.connect(self.get_url()) as connection:
                return connection.execute(f"SHOW {name}").fetchone()[0]

        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            for name, value in settings.items():
                connection.execute(f"ALTER SYSTEM SET {name} = '{value}'")
            connection.execute("SELECT pg_reload_conf()")
        wait_until(lambda: all(get_setting(name) == value for name, value in settings.items()))

    def enable_tls(self, certificate_path, key_path):
        for source, name in ((certificate_path, "server.crt"), (key_path, "server.key")):
            target = Path(shutil.copy(source, self._directory / "data" / name))
            target.chmod(0o600)
            shutil.chown(target, (self._directory / "data").owner())
        self.configure(ssl="on")

    def start_pgbouncer(self, processes):
        """Returns the port of a PgBouncer in transaction mode, in front of this server."""
        port = find_free_port()
        (self._directory / "users.txt").write_text(f'"mesh" "{self.password}"\n')
        (self._directory / "pgbouncer.ini").write_text(_PGBOUNCER_CONFIG.format(self.port, port))
        command = [*self._setpriv_prefix, find_program("pgbouncer"), "pgbouncer.ini"]
        processes.start(*command, cwd=self._directory).wait_for_port(port)
        return port

    def start(self):
        # Without fsync, commits still survive a process crash, though not an OS crash.
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        command = [
            find_program("postgres"),
            "-Ddata",
            f"-p{self.port}",
            *(f"-c{s}" for s in settings),
        ]
        self.process = Process(
            [*self._setpriv_prefix, *command], self._directory / "log", {}, cwd=self._directory
        )
        self.process.wait_for(lambda: "ready to accept connections" in self.process.output)
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.stop(signal.SIGQUIT)

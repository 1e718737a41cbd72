"""Text dumps of the stores, and loaders that restore them as if they had just been written."""

import base64
import contextlib
import json
import re
import shutil
import sqlite3
import subprocess

import psycopg
import redis

from tests.support.processes import find_program


def dump_data_directory(data_directory, output_directory):
    """Each SQLite file `NAME` becomes `NAME.sql`."""
    ignore_filter = shutil.ignore_patterns("*.db", "node.*", "audit.log")
    shutil.copytree(data_directory, output_directory, ignore=ignore_filter)
    for path in data_directory.glob("*.db"):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            lines = [*connection.iterdump(), f"PRAGMA user_version = {version};", ""]
        (output_directory / f"{path.name}.sql").write_text("\n".join(lines))


def load_data_directory(input_directory, data_directory, shift_seconds):
    """Shifts the timestamps of idempotency records by `shift_seconds`, since they expire."""
    shutil.copytree(input_directory, data_directory, ignore=shutil.ignore_patterns("*.sql"))
    for path in input_directory.glob("*.sql"):
        with contextlib.closing(
            sqlite3.connect(data_directory / path.stem, autocommit=True)
        ) as connection:
            connection.executescript(path.read_text())
            if path.stem == "idempotency.db":
                connection.execute("UPDATE claims SET seen_at = seen_at + ?", (shift_seconds,))


def dump_postgres(url, path):
    command = [find_program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Comments, psql commands and session settings depend on the version of pg_dump.
    path.write_text(re.sub(r"(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.set_config.*|)\n", "", dump))


def load_postgres(path, url):
    with psycopg.connect(url) as connection:
        connection.execute(path.read_text())


def dump_redis(url, path):
    """One JSON line for each command that restores a key, with its arguments in base64."""
    commands = []
    with redis.Redis.from_url(url) as client:
        for key in sorted(client.keys()):
            match client.type(key):
                case b"string":
                    commands.append(("SET", key, client.get(key)))
                case b"hash":
                    commands += [("HSET", key, *item) for item in client.hgetall(key).items()]
                case b"list":
                    commands.append(("RPUSH", key, *client.lrange(key, 0, -1)))
                case key_type:
                    raise NotImplementedError(f"{key} has the type {key_type}")
    lines = [
        json.dumps([name, key.decode(), *(base64.b64encode(value).decode() for value in values)])
        for name, key, *values in commands
    ]
    path.write_text("\n".join([*lines, ""]))


def load_redis(path, url, shift_seconds):
    with redis.Redis.from_url(url) as client:
        for name, key, *values in map(json.loads, path.read_text().splitlines()):
            client.execute_command(name, key, *map(base64.b64decode, values))
        for key in client.keys("toolmesh:key:*"):
            client.hincrby(key, "seen_at", shift_seconds * 1000)

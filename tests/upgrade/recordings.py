"""What `record.py` saved of each release, put back as that release left it."""

import json
import time
import uuid
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import redis
from psycopg import sql

_TIME_COLUMNS = """
    SELECT table_name, array_agg(column_name::text) FROM information_schema.columns
    WHERE table_schema = 'public' AND data_type = 'timestamp with time zone' GROUP BY table_name
"""


class Recording:
    def __init__(self, path):
        self.path, self.commit = path, path.stem
        self.facts = json.loads(self.read("facts.json"))

    def __str__(self):
        return self.commit

    def read(self, name):
        return zipfile.Path(self.path, name).read_bytes()

    def names(self, folder):
        with zipfile.ZipFile(self.path) as archive:
            return [name for name in archive.namelist() if name.startswith(f"{folder}/")]

    def restore_files(self, home):
        with zipfile.ZipFile(self.path) as archive:
            archive.extractall(home, self.names("files"))

    def restore_reports(self, redis_url):
        with redis.Redis.from_url(redis_url) as client:
            for key, reports in self.facts["reports"].items():
                client.rpush(key, *reports)

    def restore_database(self, server_url):
        """Returns the new database's URL, and the seconds by which its times were moved.

        They are moved up to now, or by now every job would have expired and been purged.
        """
        name = f"release_{uuid.uuid4().hex}"
        with psycopg.connect(server_url, autocommit=True) as server:
            server.execute(f"CREATE DATABASE {name}")
        url = urlsplit(server_url)._replace(path=f"/{name}").geturl()
        seconds = int(time.time()) - self.facts["stopped_at"]
        with psycopg.connect(url) as database:
            database.execute(self.read("database.sql"))
        with psycopg.connect(url) as database:
            database.execute("SET session_replication_role = replica")  # The ledger has triggers.
            for table, columns in database.execute(_TIME_COLUMNS).fetchall():
                moves = sql.SQL(", ").join(
                    sql.SQL("{0} = {0} + make_interval(secs => {1})").format(column, seconds)
                    for column in map(sql.Identifier, columns)
                )
                database.execute(sql.SQL("UPDATE {} SET {}").format(sql.Identifier(table), moves))
        return url, seconds


RECORDINGS = [Recording(path) for path in sorted(Path(__file__).parent.glob("releases/*.zip"))]

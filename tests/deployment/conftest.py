import os
import socket
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import boto3
import psycopg
import pytest

from inferenceflow.stack.conda import installed_programs
from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.process import Process


class S3Server(Process):
    """rclone's, which checks signatures and keeps each bucket as a folder."""

    def __init__(self, folder):
        self.port, self.buckets = free_port(), folder / "buckets"
        self.buckets.mkdir()
        rclone = installed_programs("rclone", advice="the tests need it") / "rclone"
        command = [rclone, "serve", "s3", self.buckets, f"--addr={LOOPBACK}:{self.port}"]
        command += ["--auth-key=tester,not-a-secret", "--config="]
        super().__init__("s3", command, logs=folder)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


@dataclass
class Bucket:
    folder: Path
    env: dict

    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new one, and the settings that lead to it and to nothing of the developer's."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    folder = s3_server.buckets / f"bucket-{uuid.uuid4().hex}"
    env = {
        "STORAGE_ROOT": f"s3://{folder.name}/some/prefix/",
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{s3_server.port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "not-a-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    # Through the server, which caches its folders. With that cache off, it spins and hangs.
    with mock.patch.dict(os.environ, env):
        boto3.Session().client("s3").create_bucket(Bucket=folder.name)
    return Bucket(folder, env)


@pytest.fixture
def empty_database_url(database_url):
    name = f"empty_{uuid.uuid4().hex}"
    with psycopg.connect(database_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
    return f"{database_url.rpartition('/')[0]}/{name}"

"""Corpora in a real object store: MinIO, on loopback. Run it with `make test-s3`."""

import gzip
import os
import socket
import subprocess
import urllib.request
from contextlib import suppress

import pytest

from tests.support.corpora import JSONL, TEXTS, as_arrow, hub_files, texts_in, write_files
from tests.support.models import small_run
from tests.support.program import REPOSITORY, in_a_process, k3mega, losses, refused, wait_for

USER, PASSWORD = "k3mega-tests", "only-for-these-tests"


def upload(files):
    def put():
        import fsspec

        store = fsspec.filesystem("s3")
        store.makedirs("corpora", exist_ok=True)
        store.pipe({f"corpora/{name}": x.encode() if isinstance(x, str) else x for name, x in files.items()})

    in_a_process(put)


@pytest.fixture(autouse=True)
def _server(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    client = {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": PASSWORD, "ENDPOINT_URL": f"http://{address}"}
    for name, value in (client | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    own = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [REPOSITORY / ".tools/minio/bin/minio", "server", "--quiet", "--address", address, tmp_path / "store"]

    def is_up():
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/minio/health/cluster"):
            return True

    with subprocess.Popen(command, env=os.environ | own | {"HOME": str(tmp_path)}) as server:
        try:
            wait_for(is_up, 30)
            yield
        finally:
            server.kill()


def test_folders_globs_and_files_give_the_clean_documents(monkeypatch):
    upload({f"set/{name}": content for name, content in hub_files().items()})
    upload({"shard_01.gz": gzip.compress(JSONL), "a.arrow": as_arrow()})
    for number, url in enumerate(("set", "set/", "set/**/*.parquet", "shard_01.gz", "a.arrow")):
        k3mega("prepare", f"s3://corpora/{url}", "--out", f"out{number}")
        assert texts_in(f"out{number}") == TEXTS
    upload({"a.arrow": as_arrow().replace(b"second", b"SECOND")})
    assert "inputs have changed" in refused("prepare", "s3://corpora/a.arrow", "--out", "out4")
    assert "does not exist" in refused("prepare", "s3://corpora/nothing", "--out", "out")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the password")
    assert "credentials" in refused("prepare", "s3://corpora/set", "--out", "out")


def test_a_run_trains_from_a_url_and_resumes_as_from_a_folder():
    upload({f"set/{name}": content for name, content in hub_files().items()})
    k3mega(*small_run("s3://corpora/set"), "--check", 1)
    k3mega(*small_run("s3://corpora/set", "train.stop_after=3", "parallel.dp=2"))
    assert "Preparing" not in k3mega("train", "--resume", "run").out
    k3mega(*small_run(write_files("set", hub_files()), "run.dir=local", "parallel.dp=2"))
    assert losses() == losses("local")

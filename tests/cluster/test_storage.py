"""Places in S3 and their cache, against a real server."""

import os
import random
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context

import pytest
from servers import free_port
from services import BUCKET

from actorlab.core.errors import UserError
from actorlab.core.paths import (
    cached_copy,
    existing_paths,
    fresh_copy,
    map_in_threads,
    prefetch_to_cache,
    remove_tree,
    staged_write,
)
from actorlab.runtime.storage import cache, lease
from actorlab.runtime.storage import s3 as service
from actorlab.runtime.storage.s3 import S3Path

pytestmark = pytest.mark.slow


@pytest.fixture
def top(s3, monkeypatch, tmp_path):
    for name, value in (s3.environment | {"ACTORLAB_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    service._client.cache_clear()
    yield S3Path.at(f"s3://{BUCKET}/{uuid.uuid4().hex}/")
    service._client.cache_clear()


def put(place, content):
    with staged_write(place) as draft:
        draft.write_bytes(content)
    return place


def read(place):
    with cached_copy(place) as path:
        return path.read_bytes()


def in_cache(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/*/content/*")}


def test_a_listing_has_every_page(top):
    places = [top / f"a b+{number}" for number in range(1005)]
    map_in_threads(lambda place: place.ask("put_object", Body=b""), places)
    assert existing_paths([*places, top / "absent"]) == set(places)
    remove_tree(top)
    assert list(top.files()) == []


def test_a_large_file_goes_up_in_parts(top):
    place = put(top / "large", content := random.Random(0).randbytes(40 << 20))
    assert place.ask("head_object")["ETag"].endswith('-2"')
    assert read(place) == content


def test_a_folder_appears_whole_or_not_at_all(top):
    def write(fails):
        with staged_write(top / "model") as draft:
            (draft / "inner").mkdir(parents=True)
            (draft / "inner/weights").write_text("1")
            assert not fails

    with pytest.raises(AssertionError):
        write(fails=True)
    assert list(top.iterdir()) == []
    write(fails=False)
    for opened in (cached_copy, fresh_copy):
        with opened(top / "model") as folder:
            assert (folder / "inner/weights").read_text() == "1"


def test_an_object_that_does_not_match_its_checksum_is_not_used(top, tmp_path):
    place = put(top / "video", b"sound")
    place.ask("put_object", Body=b"spoilt", Metadata=place.ask("head_object")["Metadata"])
    with pytest.raises(UserError, match="does not match its checksum"):
        read(place)
    assert in_cache(tmp_path) == set()


def test_a_copy_is_fetched_once_unless_it_is_damaged(top, monkeypatch):
    place = put(top / "video", b"sound")
    with cached_copy(place) as path:
        path.write_bytes(b"wound")
    assert read(place) == b"sound"

    # As when the disk itself spoils it, which leaves the file's times as they were.
    monkeypatch.setattr(cache, "_signs", lambda content: [])
    read(place)
    path.write_bytes(b"wound")
    monkeypatch.setattr(cache, "RECHECK_SECONDS", 0)
    assert read(place) == b"sound"
    place.unlink()
    assert read(place) == b"sound"


def test_the_oldest_copies_go_first_and_one_in_use_stays(top, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTORLAB_CACHE_GB", "3.5e-6")
    a, b, c, d = (put(top / name, bytes(1000)) for name in "abcd")
    with cached_copy(a):
        for place in (b, c, b, d):
            time.sleep(0.02)  # the grain of a file's time
            read(place)
    assert in_cache(tmp_path) == {"a", "b", "d"}
    with pytest.raises(UserError, match="Raise ACTORLAB_CACHE_GB"):
        read(put(top / "large", bytes(4000)))


def test_fetching_ahead_stops_when_the_cache_is_full(top, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTORLAB_CACHE_GB", "2e-4")
    prefetch_to_cache([put(top / str(number), bytes(1000)) for number in range(300)])
    assert {str(number) for number in range(150)} <= in_cache(tmp_path)
    assert len(in_cache(tmp_path)) <= 200


def read_at_random(top, seed):
    return all(read(top / str(n)) == bytes([n]) * 1000 for n in random.Random(seed).choices(range(20), k=150))


def test_processes_share_a_cache_that_is_too_small(top, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTORLAB_CACHE_GB", "8e-6")
    for number in range(20):
        put(top / str(number), bytes([number]) * 1000)
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        assert all(pool.map(read_at_random, [top] * 4, range(4)))
    assert 0 < len(in_cache(tmp_path)) <= 8


def test_a_disk_with_no_room_at_all_is_named(top, tmp_path):
    place = put(top / "video", bytes(1 << 20))
    program = f"from {S3Path.__module__} import S3Path; S3Path.at('{place}').cached().__enter__()"
    (tmp_path / "cache").mkdir()
    mount = f'mount -t tmpfs -o size=256k none {tmp_path}/cache && exec "$@"'
    command = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", sys.executable, "-c", program
    assert "is full, even with that cache emptied" in subprocess.run(command, capture_output=True, text=True).stderr


def test_throttling_is_waited_out(top, monkeypatch):
    """No server throttles on request, so this one gives S3's documented answer, more often than boto3 tries."""
    answers = [(503, b"<Error><Code>SlowDown</Code></Error>")] * 3 + [(200, b"content")]

    class Throttling(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setattr("actorlab.runtime.retry.PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Throttling) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            slow = service.Service(f"http://127.0.0.1:{server.server_port}")
            assert S3Path(BUCKET, "key", slow).read_bytes() == b"content"
        finally:
            server.shutdown()


def test_a_lease_has_one_holder_and_outlives_none(top, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "SILENT_SECONDS", 2)
    place = put(top / "lock", b"a-dead-process 1")
    with lease.hold_lease(place, "taken"), pytest.raises(UserError, match="taken"), lease.hold_lease(place, "taken"):
        pytest.fail("Both hold it")
    assert not place.exists()

    with pytest.raises(UserError, match="taken"), lease.hold_lease(place, "taken"):
        put(place, b"a-successor 1")
        time.sleep(60)
    assert place.read_bytes() == b"a-successor 1"


@pytest.mark.parametrize(
    ("variable", "value", "fix"),
    [
        ("ACTORLAB_STORAGE", "/mnt/shared", "leave it unset"),
        ("ACTORLAB_STORAGE", "s3://no-such-bucket/x", "Create the bucket"),
        ("AWS_SECRET_ACCESS_KEY", "a-wrong-secret", "Give every node credentials"),
        ("AWS_ACCESS_KEY_ID", "", "Give every node credentials"),
        ("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}", "Check that the service is running"),
    ],
    ids=["folder", "bucket", "secret", "no-key", "endpoint"],
)
def test_doctor_names_the_fix_for_storage(top, command, monkeypatch, variable, value, fix):
    monkeypatch.setenv("ACTORLAB_STORAGE", str(top))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv(variable, value)
    result = command("doctor")
    assert (result.code, "FAULT Storage" in result.out, fix in result.out) == (2, True, True), result.out
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in result.out + result.err


def test_doctor_names_every_other_fault_at_once(top, command, monkeypatch, new_workspace):
    shell, nobody = new_workspace(prepared=False), f"127.0.0.1:{free_port()}"
    shell("dvc", "remote", "add", "--default", "storage", str(top / "dvc"))
    monkeypatch.chdir(shell.root)
    wrong = {
        "MLFLOW_TRACKING_URI": f"http://me:a-password@{nobody}",
        "RAY_ADDRESS": nobody,
        "ACTORLAB_CACHE_GB": "1e-6",
    }
    for name, value in (wrong | {"ACTORLAB_STORAGE": str(top)}).items():
        monkeypatch.setenv(name, value)
    result = command("doctor")
    fixes = "`dvc push`", "MLFLOW_TRACKING_URI names a running server", "ray job submit", "Raise ACTORLAB_CACHE_GB"
    assert [fix for fix in fixes if fix not in result.out] == [], result.out
    assert (result.code, "4 of 7" in result.err, "a-password" in result.out + result.err) == (2, True, False)

    shell("dvc", "remote", "modify", "storage", "secret_access_key", "a-secret")
    assert ".dvc/config holds a secret_access_key" in command("doctor").out

"""S3 paths, the node cache, the lease, the DVC remote and `doctor`, against a real S3 server."""

import hashlib
import io
import os
import pickle
import random
import socket
import subprocess
import sys
import tarfile
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context

import pytest
import yaml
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
from actorlab.runtime import retry
from actorlab.runtime.doctor import check_cluster
from actorlab.runtime.dvc.remote import DvcRemote
from actorlab.runtime.storage import cache, lease, service
from actorlab.runtime.storage.s3 import S3Path

pytestmark = pytest.mark.slow


@pytest.fixture
def root(s3, monkeypatch, tmp_path):
    for name, value in (s3.environment | {"ACTORLAB_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    service._file_system.cache_clear()
    yield S3Path.parse(f"s3://{BUCKET}/{uuid.uuid4().hex}/")
    service._file_system.cache_clear()


def put(path, content):
    with staged_write(path) as draft:
        draft.write_bytes(content)
    return path


def read(path):
    with cached_copy(path) as copy:
        return copy.read_bytes()


def in_cache(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/*/content/*")}


def test_a_listing_has_every_page(root):
    paths = [root / f"a b+{number}" for number in range(1005)]
    map_in_threads(lambda path: path.call("put_object", Body=b""), paths)
    assert existing_paths([*paths, root / "absent"]) == set(paths)
    remove_tree(root)
    assert list(root.files()) == []


def test_another_nodes_writes_are_seen_at_once(root, s3):
    first, second = put(root / "first", b"1"), root / "second"
    assert (list(root.iterdir()), list(root.files()), second.exists()) == ([first], [first], False)
    s3.client.put_object(Bucket=BUCKET, Key=second.key, Body=b"2")
    s3.client.delete_object(Bucket=BUCKET, Key=first.key)
    assert (list(root.iterdir()), list(root.files()), first.exists()) == ([second], [second], False)


def test_a_prefix_is_not_an_object_and_an_object_has_no_children(root):
    file = put(root / "folder/file", b"")
    assert (list(root.iterdir()), file.parent.exists()) == ([file.parent], False)
    for path in (file, root / "missing"):
        assert [*path.iterdir(), *path.files()] == []
    for listing in (S3Path.iterdir, S3Path.files):
        with pytest.raises(UserError, match="Create the bucket"):
            listing(S3Path.parse("s3://no-such-bucket/folder"))


def test_a_name_is_not_a_pattern(root):
    put(root / "take[12]/clip*", b"")
    other = put(root / "take1/clip", b"")
    remove_tree(root / "take[12]")
    assert list(root.files()) == [other]


def test_objects_keep_the_layout_that_users_have_stored(root, s3, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "weights").write_bytes(b"1")
    for path, source, more in ((root / "file", folder / "weights", {}), (root / "model", folder, {"folder": "tar"})):
        path.upload(source)
        stored = s3.client.get_object(Bucket=BUCKET, Key=path.key)
        content, metadata = stored["Body"].read(), {name.lower(): value for name, value in stored["Metadata"].items()}
        assert metadata == {"md5": hashlib.md5(content).hexdigest(), **more}
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert archive.getnames() == [".", "./weights"]


def test_a_large_file_goes_up_in_parts(root):
    path = put(root / "large", content := random.Random(0).randbytes(40 << 20))
    assert path.call("head_object")["ETag"].endswith('-3"')
    assert read(path) == content


def test_a_folder_appears_whole_or_not_at_all(root):
    def write(fails):
        with staged_write(root / "model") as draft:
            (draft / "inner").mkdir(parents=True)
            (draft / "inner/weights").write_text("1")
            assert not fails

    with pytest.raises(AssertionError):
        write(fails=True)
    assert list(root.iterdir()) == []
    write(fails=False)
    for opened in (cached_copy, fresh_copy):
        with opened(root / "model") as folder:
            assert (folder / "inner/weights").read_text() == "1"


def test_an_object_that_does_not_match_its_checksum_is_not_used(root, tmp_path):
    path = put(root / "video", b"sound")
    path.call("put_object", Body=b"spoilt", Metadata=path.call("head_object")["Metadata"])
    with pytest.raises(UserError, match="does not match its checksum"):
        read(path)
    assert in_cache(tmp_path) == set()


def test_a_copy_is_fetched_once_unless_it_is_damaged(root, monkeypatch):
    path = put(root / "video", b"sound")
    with cached_copy(path) as copy:
        copy.write_bytes(b"stain")
    assert read(path) == b"sound"

    # As when the disk itself spoils it, which leaves the file's times as they were.
    monkeypatch.setattr(cache, "_signature", lambda content: [])
    read(path)
    copy.write_bytes(b"stain")
    monkeypatch.setattr(cache, "RECHECK_SECONDS", 0)
    assert read(path) == b"sound"
    path.unlink()
    assert read(path) == b"sound"


def test_the_oldest_copies_go_first_and_one_in_use_stays(root, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTORLAB_CACHE_GB", "3.5e-6")
    a, b, c, d = (put(root / name, bytes(1000)) for name in "abcd")
    with cached_copy(a):
        for path in (b, c, b, d):
            time.sleep(0.02)  # the grain of a file's time
            read(path)
    assert in_cache(tmp_path) == {"a", "b", "d"}
    with pytest.raises(UserError, match="Raise ACTORLAB_CACHE_GB"):
        read(put(root / "large", bytes(4000)))


def test_prefetching_stops_when_the_cache_is_full(root, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTORLAB_CACHE_GB", "2e-4")
    prefetch_to_cache([put(root / str(number), bytes(1000)) for number in range(300)])
    assert {str(number) for number in range(150)} <= in_cache(tmp_path)
    assert len(in_cache(tmp_path)) <= 200


def read_at_random(root, seed):
    return all(read(root / str(n)) == bytes([n]) * 1000 for n in random.Random(seed).choices(range(20), k=150))


def test_processes_share_a_cache_that_is_too_small(root, monkeypatch, tmp_path):
    monkeypatch.setenv("ACTORLAB_CACHE_GB", "8e-6")
    for number in range(20):
        put(root / str(number), bytes([number]) * 1000)
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        assert all(pool.map(read_at_random, [root] * 4, range(4)))
    assert 0 < len(in_cache(tmp_path)) <= 8
    assert (root / "1").read_bytes() == bytes([1]) * 1000  # the forks have left this process's connection alone


def test_a_disk_with_no_room_at_all_is_named(root, tmp_path):
    path = put(root / "video", bytes(1 << 20))
    program = f"from {S3Path.__module__} import S3Path; S3Path.parse('{path}').cached().__enter__()"
    (tmp_path / "cache").mkdir()
    mount = f'mount -t tmpfs -o size=256k none {tmp_path}/cache && exec "$@"'
    command = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", sys.executable, "-c", program
    assert "is full, even with that cache emptied" in subprocess.run(command, capture_output=True, text=True).stderr


@contextmanager
def scripted_object(*responses):
    """Yield an object whose server gives these responses in turn. Each is a status, a body and the length it claims."""
    remaining = list(responses)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = remaining.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield S3Path(BUCKET, "key", service.S3Service(f"http://127.0.0.1:{server.server_port}"))
        finally:
            server.shutdown()
    assert not remaining


@pytest.mark.parametrize(
    "fault",
    [
        (503, b"<Error><Code>SlowDown</Code></Error>", None),
        (400, b"<Error><Code>RequestTimeout</Code></Error>", None),
        (502, b"Bad gateway", None),
        (200, b"cont", 7),
    ],
    ids=["throttled", "timed-out", "proxy", "cut-short"],
)
def test_an_outage_is_waited_out(root, monkeypatch, caplog, fault):
    """No real server fails on request, so a scripted one does, more often than botocore retries."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setattr(retry, "PAUSE_SECONDS", 0)
    with scripted_object(*[fault] * 3, (200, b"content", None)) as path:
        assert read(path) == b"content"
    assert caplog.text.count("S3 is not answering") == 1


def test_a_refusal_is_not_retried(root):
    denied = 403, b"<Error><Code>AccessDenied</Code></Error>", None
    with scripted_object(denied) as path, pytest.raises(UserError, match="Give every node credentials"):
        path.read_bytes()


@pytest.mark.parametrize("size", [1, 30 << 20], ids=["no-answer", "takes-no-data"])
def test_an_upload_to_a_silent_service_times_out(root, monkeypatch, size):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(service, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(retry, "MAX_OUTAGE_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        silent = service.S3Service(f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(UserError, match="Check that the service is running"):
            put(S3Path(BUCKET, "key", silent), bytes(size))


def test_a_lease_has_one_holder_and_outlives_none(root, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    path = put(root / "lock", b"a-dead-process 1")
    with lease.hold_lease(path, "taken"), pytest.raises(UserError, match="taken"), lease.hold_lease(path, "taken"):
        pytest.fail("Both hold it")
    assert not path.exists()

    with pytest.raises(UserError, match="taken"), lease.hold_lease(path, "taken"):
        put(path, b"a-successor 1")
        time.sleep(60)
    assert path.read_bytes() == b"a-successor 1"


def test_the_dvc_remote_is_read_without_the_repository(root, s3, shell_in, tmp_path):
    contents = {"labels.csv": b"labels", "day 1/clip.mp4": b"clip"}
    (workspace := tmp_path / "workspace").mkdir()
    for name, content in contents.items():
        put(workspace / "data" / name, content)
    shell, secret = shell_in(workspace, **s3.environment), s3.environment["AWS_SECRET_ACCESS_KEY"]
    shell("dvc", "init", "--no-scm")
    assert DvcRemote.from_workspace(workspace) is None
    shell("dvc", "remote", "add", "--default", "storage", str(root))
    for option, value in (("access_key_id", s3.environment["AWS_ACCESS_KEY_ID"]), ("secret_access_key", secret)):
        shell("dvc", "remote", "modify", "--local", "storage", option, value)
    shell("dvc", "add", "data")
    folder_hash = yaml.safe_load((workspace / "data.dvc").read_text())["outs"][0]["md5"]
    remote = DvcRemote.from_workspace(workspace)
    assert remote.list_files(folder_hash) is None
    sent = pickle.dumps(remote)
    assert secret.encode() not in sent

    shell("dvc", "push")
    remote, pulled = pickle.loads(sent), tmp_path / "pulled"
    remote.pull(files := remote.list_files(folder_hash), pulled)
    assert {name: (pulled / name).read_bytes() for name in files} == contents

    (stored,) = (path for path in root.files() if path.name == files["labels.csv"][2:])
    put(stored, b"damaged")
    with pytest.raises(UserError, match="does not match its checksum"):
        remote.pull(files, pulled)
    stored.unlink()
    with pytest.raises(UserError, match=r"labels\.csv is not in .* Run `dvc push`"):
        remote.pull(files, pulled)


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
def test_doctor_names_the_fix_for_storage(root, command, monkeypatch, variable, value, fix):
    monkeypatch.setenv("ACTORLAB_STORAGE", str(root))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv(variable, value)
    result = command("doctor")
    assert (result.code, "FAULT Storage" in result.out, fix in result.out) == (2, True, True), result.out
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in result.out + result.err


def test_doctor_names_every_other_fault_at_once(root, command, monkeypatch, new_workspace):
    shell, nobody = new_workspace(prepared=False), f"127.0.0.1:{free_port()}"
    shell("dvc", "remote", "add", "--default", "storage", str(root / "dvc"))
    monkeypatch.chdir(shell.root)
    wrong = {
        "MLFLOW_TRACKING_URI": f"http://me:a-password@{nobody}",
        "RAY_ADDRESS": nobody,
        "ACTORLAB_CACHE_GB": "1e-6",
    }
    for name, value in (wrong | {"ACTORLAB_STORAGE": str(root)}).items():
        monkeypatch.setenv(name, value)
    timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT")
    result = command("doctor")
    fixes = "`dvc push`", "MLFLOW_TRACKING_URI names a running server", "ray job submit", "Raise ACTORLAB_CACHE_GB"
    assert [fix for fix in fixes if fix not in result.out] == [], result.out
    assert (result.code, "4 of 7" in result.err, "a-password" in result.out + result.err) == (2, True, False)
    assert os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") == timeout

    shell("dvc", "remote", "modify", "storage", "secret_access_key", "a-secret")
    assert ".dvc/config holds a secret_access_key" in command("doctor").out


def test_doctor_objects_to_a_cluster_that_asks_for_no_token(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.raises(UserError, match="asks for no token"):
        check_cluster(workspace=None)

"""From a laptop's workspace to a promoted model on two nodes with no shared disk; then the same again, with faults.

Each test starts from the promoted model, with a laptop of its own and every service running.
"""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import requests
from botocore.exceptions import ClientError
from services import BUCKET, until

from actorlab.runtime.storage.cache import PIN

pytestmark = pytest.mark.slow

IN_OTHER_STORAGE = "env", f"ACTORLAB_STORAGE=s3://{BUCKET}/other"
TRAIN = "env", f"ACTORLAB_STORAGE=s3://{BUCKET}/faults", "actorlab", "train-action"


def cached(node, suffix):
    return list(node.cache.glob(f"*/*/content/*{suffix}"))


def hold_between_reads(worker):
    """Lets a suspended worker go on until it is suspended with no cached file in use."""

    def is_between_reads():
        until(lambda: worker.status() == psutil.STATUS_STOPPED)
        if reading := any(file.readlink().name == PIN for file in Path(f"/proc/{worker.pid}/fd").iterdir()):
            worker.resume()
            time.sleep(0.005)
            worker.suspend()
        return not reading

    until(is_between_reads)


def open_ports(node):
    for process in node.process.family():
        with suppress(psutil.Error):
            listening = [one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
            yield from (address.port for address in listening if address.ip in ("0.0.0.0", "::"))


@pytest.fixture(scope="module")
def promoted(running_cluster):
    """Runs each flow as a job, and notes what later jobs would change."""
    cluster, seen = running_cluster, SimpleNamespace()
    cluster.new_laptop()
    seen.doctor = cluster.job("actorlab", "doctor")
    cluster.job("python", "flows/prepare.py")
    seen.stored = cluster.s3.objects("storage/store/")
    cluster.job("actorlab", "train-detector")
    cluster.job("actorlab", "propose")
    seen.training = cluster.job("actorlab", "train-action")
    seen.cached = [cached(node, ".mp4") for node in (cluster.head, cluster.worker)]
    cluster.job("actorlab", "evaluate")
    cluster.job("actorlab", "register")
    cluster.job("actorlab", "promote", "promote.minimum=0", "promote.max_latency_ms=1e6")
    (seen.run,), (seen.chances,) = cluster.runs("train-action"), cluster.s3.objects("storage/chances/")
    seen.left_behind = cluster.s3.objects("storage/checkpoints/") | cluster.s3.objects("storage/locks/")
    return seen


@pytest.fixture(scope="module")
def recorded(running_cluster, promoted):
    """A laptop on which DVC has recorded, pushed and committed what the jobs made."""
    laptop = running_cluster.new_laptop()
    laptop.printed = laptop("env", f"RAY_ADDRESS={running_cluster.address}", "dvc", "repro")
    laptop("dvc", "push")
    laptop("git", "add", "--all")
    laptop("git", "-c", "user.name=tests", "-c", "user.email=", "commit", "--message", "Record the results")
    return laptop


@pytest.fixture
def cluster(running_cluster, promoted):
    running_cluster.new_laptop()
    yield running_cluster
    running_cluster.restore()
    assert running_cluster.secrets_written() == []


def test_jobs_end_with_a_promoted_model(cluster, promoted):
    assert "All is ready" in promoted.doctor and "on 2 x 1 cores" in promoted.training
    assert (len(promoted.stored), all(promoted.cached), promoted.left_behind) == (2 * 8, True, {})
    champion, trained = cluster.client.get_model_version_by_alias("action", "champion"), promoted.run
    assert champion.tags["actorlab.training_run"] == trained.info.run_id
    assert trained.data.tags["dvc.data_hash"] in (cluster.laptop.root / "data.dvc").read_text()
    assert len(trained.data.tags["actorlab.code_hash"]) == 24
    assert any(key.endswith("model.safetensors") for key in cluster.s3.objects("mlflow/"))
    assert not list(cluster.head.cache.parent.glob("ray/session_2*/runtime_resources/**/*.mkv"))


def test_predict_reads_and_writes_s3(cluster, tmp_path):
    videos = sorted((cluster.laptop.root / "data/videos").glob("test-*"))
    for video in videos:
        cluster.s3.client.upload_file(str(video), BUCKET, f"new/{video.name}")
    cluster.s3.client.put_object(Bucket=BUCKET, Key="new/bad.mp4", Body=b"not a video")
    predict = "actorlab", "predict", "models:/action@champion"
    printed = cluster.job(*predict, f"s3://{BUCKET}/new", "--out", f"s3://{BUCKET}/found", "--render", code=1)
    assert "for 2 of 3 videos" in printed and f"s3://{BUCKET}/new/bad.mp4" in printed
    assert {f"found/rendered/{video.stem}.mp4" for video in videos} < set(cluster.s3.objects("found/"))
    assert not cluster.s3.objects("storage/scratch/")

    cluster.laptop(*predict, *videos, "--out", tmp_path)
    (tmp_path / "theirs.csv").write_bytes(cluster.s3.read("found/predictions.csv"))
    ours, theirs = (pd.read_csv(tmp_path / name) for name in ("predictions.csv", "theirs.csv"))
    assert len(ours) > 0
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)


def test_a_sweep_with_a_bank_runs_on_both_nodes_and_is_applied_at_home(cluster):
    sweep = "actorlab", "sweep", "train.steps=4", "train.workers=1", "sweep.space={clip.size: [16, 24]}"
    sweep += "action.bank={block: average, seconds: 3, threshold: 0.05}", "action.backbone.frozen_stages=all"
    printed = cluster.job(*sweep)
    assert "Running 2 trials at a time" in printed and "0 failed" in printed
    assert "trials at a time" not in cluster.laptop(*sweep, "--apply")
    assert re.search(r"^  size: (16|24)$", (cluster.laptop.root / "params.yaml").read_text(), re.MULTILINE)


def test_dvc_records_what_the_jobs_made_and_a_second_clone_only_registers(cluster, recorded, shell_in, tmp_path):
    printed = recorded.printed
    assert "Reused near" in printed and "The model that a job trained" in printed and "Training" not in printed
    assert len(cluster.client.search_model_versions("name = 'action'")) == 1

    clone = shell_in(tmp_path, **cluster.s3.environment)
    clone("git", "clone", recorded.root, ".")
    clone("dvc", "pull")
    assert clone.repro() == ["actorlab-sync", "register"]
    assert (tmp_path / "models/action/model.safetensors").is_file()


def test_a_killed_prepare_keeps_what_it_finished_and_a_job_reads_dvc_lock(cluster, promoted, recorded):
    def stored():
        return cluster.s3.objects("other/store/")

    cluster.new_laptop(recorded)
    killed = cluster.submit(*IN_OTHER_STORAGE, "actorlab", "prepare")
    until(lambda: sum(key.endswith(".index") for key in stored()) >= 2, killed)
    for driver in cluster.head.process.descendants("bin/actorlab prepare"):
        driver.kill()
    killed.end(code=1)
    *finished, half = [key.removesuffix(".index") for key in stored() if key.endswith(".index")]
    cluster.s3.client.delete_object(Bucket=BUCKET, Key=f"{half}.index")  # whichever moment the kill met
    cluster.s3.client.put_object(Bucket=BUCKET, Key=f"{half}.mp4", Body=b"cut short")
    before = {key: at for key, at in stored().items() if key.partition(".")[0] in finished}

    cluster.lose_the_worker()  # so that one worker scores what two did
    printed = cluster.job(*IN_OTHER_STORAGE, "actorlab", "evaluate")
    assert "/models/action" in printed and "Proposed" not in printed and "Prepared" not in printed
    assert before and before.items() <= stored().items()
    assert cluster.s3.read(f"{half}.mp4") == cluster.s3.read(f"{half}.mp4".replace("other", "storage"))
    (alone,) = cluster.s3.objects("other/chances/")
    assert cluster.s3.read(alone) == cluster.s3.read(promoted.chances)


def test_a_request_that_cannot_be_met_fails(cluster):
    cluster.lose_the_worker()
    assert "`workers` is 2, but the cluster has 1 cores" in cluster.job("actorlab", "train-action", code=1)


def test_a_training_survives_every_fault_with_the_same_weights(cluster, promoted, recorded):
    def checkpointed():
        for key in cluster.s3.objects("faults/checkpoints/"):
            with suppress(ClientError):
                if key.endswith("latest.json"):
                    return json.loads(cluster.s3.read(key))["step"]
        return 0

    def goes_on(job, skipping=0):
        """Returns the second node's worker, held still so that the training cannot end before the next fault."""
        reached = checkpointed() + skipping
        until(lambda: checkpointed() > reached, job)
        (worker,) = cluster.worker.process.descendants("ray::RayTrainWorker")
        worker.suspend()
        return worker

    cluster.new_laptop(recorded)
    earlier = len(cluster.runs("train-action"))
    first = cluster.submit(*TRAIN)
    worker = goes_on(first)
    assert "already running" in cluster.job(*TRAIN, code=1, own_folder=False)

    hold_between_reads(worker)  # damage in the middle of a read costs a restart, and those are counted below
    damaged = {video: video.read_bytes() for video in cached(cluster.worker, ".mp4")}
    for video, content in damaged.items():
        times = video.stat()
        video.write_bytes(content[::-1])
        os.utime(video, ns=(times.st_atime_ns, times.st_mtime_ns))
    with suppress(OSError):
        (cluster.worker.cache / "filler").write_bytes(bytes(64 << 20))
    assert os.statvfs(cluster.worker.cache).f_bavail == 0 < len(damaged)
    worker.resume()

    worker = goes_on(first)
    for service in (cluster.s3, cluster.mlflow):
        service.kill()
    worker.resume()
    until(lambda: "S3 is not answering" in first.output, first)
    cluster.s3.start().wait()
    worker = goes_on(first, skipping=10)  # past a report
    until(lambda: "MLflow is not answering" in first.output, first)
    cluster.mlflow.start().wait()

    worker.kill()
    goes_on(first)
    cluster.worker.kill()
    cluster.worker.start().wait()

    worker = goes_on(first)
    for driver in cluster.head.process.descendants("bin/actorlab train-action"):
        driver.kill()
    worker.resume()
    first.end(code=1)
    assert "Resuming from the checkpoint" in cluster.job(*TRAIN)

    (survivor,), undisturbed = cluster.runs("train-action")[:-earlier], promoted.run
    assert survivor.data.tags["actorlab.model_hash"] == undisturbed.data.tags["actorlab.model_hash"]
    assert (survivor.info.status, survivor.data.metrics["train/restarts"]) == ("FINISHED", 2)
    curve = cluster.client.get_metric_history(survivor.info.run_id, "train/loss")
    assert {point.step for point in curve} >= set(range(5, 31, 5))
    assert not any(node.process.descendants("ray::RayTrainWorker") for node in (cluster.head, cluster.worker))


def test_with_no_mlflow_server_artefacts_go_to_the_storage(cluster):
    bare = f"MLFLOW_TRACKING_URI={cluster.postgres.address}", "MLFLOW_EXPERIMENT_NAME=bare"
    cluster.laptop("env", *bare, "actorlab", "prepare")
    assert any(key.endswith("report/index.html") for key in cluster.s3.objects("storage/mlflow/"))


def test_nodes_that_share_nothing_need_storage(cluster):
    alone = "env", "--unset=ACTORLAB_STORAGE", f"RAY_ADDRESS={cluster.address}"
    assert "do not all see this machine's files" in cluster.laptop(*alone, "actorlab", "prepare", code=2)


def test_the_cluster_wants_its_token_and_no_secret_is_written(cluster):
    assert requests.get(f"{cluster.dashboard}/api/jobs/", timeout=60).status_code == 401
    for port in {port for node in (cluster.head, cluster.worker) for port in open_ports(node)}:
        for path in ("metrics", "api/jobs/", "logs/"):
            with suppress(requests.RequestException):  # most speak gRPC
                assert not requests.get(f"http://127.0.0.1:{port}/{path}", timeout=10).ok, port
    assert cluster.secrets_written() == []

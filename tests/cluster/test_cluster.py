"""From a laptop's workspace to a promoted model on two nodes with no shared disk; then the same again, with faults.

The tests run in this order, and each goes on from the one before.
"""

import json
import os
import re
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import requests
from botocore.exceptions import ClientError
from services import BUCKET, until

pytestmark = pytest.mark.slow

IN_OTHER_STORAGE = "env", f"ACTORLAB_STORAGE=s3://{BUCKET}/other"
TRAIN = *IN_OTHER_STORAGE, "actorlab", "train-action"


def cached(node, suffix):
    return list(node.cache.glob(f"*/*/content/*{suffix}"))


def open_ports(node):
    for process in node.process.family():
        with suppress(psutil.Error):
            listening = [one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
            yield from (address.port for address in listening if address.ip in ("0.0.0.0", "::"))


def test_jobs_end_with_a_promoted_model(cluster):
    assert "All is ready" in cluster.job("actorlab", "doctor")
    cluster.job("python", "flows/prepare.py")
    assert len(cluster.s3.objects("storage/store/")) == 2 * 8
    cluster.job("actorlab", "train-detector")
    cluster.job("actorlab", "propose")
    assert "on 2 x 1 cores" in cluster.job("actorlab", "train-action")
    assert cached(cluster.head, ".mp4") and cached(cluster.worker, ".mp4")
    cluster.job("actorlab", "evaluate")
    cluster.job("actorlab", "register")
    cluster.job("actorlab", "promote", "promote.minimum=0", "promote.max_latency_ms=1e6")

    champion, (trained,) = cluster.client.get_model_version_by_alias("action", "champion"), cluster.runs("train-action")
    assert champion.tags["actorlab.training_run"] == trained.info.run_id
    assert trained.data.tags["dvc.data_hash"] in (cluster.laptop.root / "data.dvc").read_text()
    assert len(trained.data.tags["actorlab.code_hash"]) == 24
    assert any(key.endswith("model.safetensors") for key in cluster.s3.objects("mlflow/"))
    assert not list(cluster.head.cache.parent.glob("ray/session_2*/runtime_resources/**/*.mkv"))
    assert not cluster.s3.objects("storage/checkpoints/") and not cluster.s3.objects("storage/locks/")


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
    params = (cluster.laptop.root / "params.yaml").read_text()
    assert "trials at a time" not in cluster.laptop(*sweep, "--apply")
    assert re.search(r"^  size: (16|24)$", (cluster.laptop.root / "params.yaml").read_text(), re.MULTILINE)
    (cluster.laptop.root / "params.yaml").write_text(params)


def test_dvc_records_what_the_jobs_made_and_a_second_clone_reruns_nothing(cluster, shell_in, tmp_path):
    laptop = cluster.laptop
    printed = laptop("env", f"RAY_ADDRESS={cluster.address}", "dvc", "repro")
    assert "Reused near" in printed and "The model that a job trained" in printed and "Training" not in printed
    assert len(cluster.client.search_model_versions("name = 'action'")) == 1
    laptop("dvc", "push")
    laptop("git", "add", "--all")
    laptop("git", "-c", "user.name=tests", "-c", "user.email=", "commit", "--message", "Record the results")

    clone = shell_in(tmp_path, **cluster.s3.environment)
    clone("git", "clone", laptop.root, ".")
    clone("dvc", "pull")
    assert clone.repro() == []
    assert (tmp_path / "models/action/model.safetensors").is_file()


def test_a_killed_prepare_keeps_what_it_finished_and_a_job_reads_dvc_lock(cluster):
    def stored():
        return cluster.s3.objects("other/store/")

    killed = cluster.submit(*IN_OTHER_STORAGE, "actorlab", "prepare")
    until(lambda: sum(key.endswith(".index") for key in stored()) >= 2, killed, pause=0.1)
    for driver in cluster.head.process.descendants("bin/actorlab prepare"):
        driver.kill()
    killed.end(code=1)
    *finished, half = [key.removesuffix(".index") for key in stored() if key.endswith(".index")]
    cluster.s3.client.delete_object(Bucket=BUCKET, Key=f"{half}.index")  # whichever moment the kill met
    cluster.s3.client.put_object(Bucket=BUCKET, Key=f"{half}.mp4", Body=b"cut short")
    before = {key: at for key, at in stored().items() if key.partition(".")[0] in finished}

    cluster.worker.kill()  # so that one worker scores what two did
    printed = cluster.job(*IN_OTHER_STORAGE, "actorlab", "evaluate")
    assert "/models/action" in printed and "Proposed" not in printed and "Prepared" not in printed
    assert before and before.items() <= stored().items()
    assert cluster.s3.read(f"{half}.mp4") == cluster.s3.read(f"{half}.mp4".replace("other", "storage"))
    (alone,), (together,) = (list(cluster.s3.objects(f"{one}/chances/")) for one in ("other", "storage"))
    assert cluster.s3.read(alone) == cluster.s3.read(together)


def test_a_request_that_cannot_be_met_fails(cluster):
    assert "`workers` is 2, but the cluster has 1 cores" in cluster.job(*TRAIN, code=1)
    cluster.worker.start().wait()


def test_a_training_survives_every_fault_with_the_same_weights(cluster):
    def checkpointed():
        for key in cluster.s3.objects("other/checkpoints/"):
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

    first = cluster.submit(*TRAIN)
    worker = goes_on(first)
    assert "already running" in cluster.job(*TRAIN, code=1, own_folder=False)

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
    assert "Going on from the checkpoint" in cluster.job(*TRAIN)

    survivor, undisturbed = cluster.runs("train-action")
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
    written = [path.read_bytes() for path in cluster.logs()] + [repr(run).encode() for run in cluster.runs("prepare")]
    written += [
        cluster.s3.read(key) for prefix in ("mlflow/", "storage/results/") for key in cluster.s3.objects(prefix)
    ]
    for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
        assert not any(cluster.laptop.environment[name].encode() in content for content in written)

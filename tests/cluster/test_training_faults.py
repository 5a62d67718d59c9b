"""One training that meets every fault in turn, beside one that meets only an MLflow outage."""

import json
import signal
import time
from contextlib import suppress

import psutil
import pytest
from mlflow import MlflowClient
from servers import family_of, free_port, stop, wait_for

pytestmark = pytest.mark.slow

STEPS = 200
TRAIN = "actorlab", "train-action", f"train.steps={STEPS}", "train.checkpoint_every=20", "train.validate_every=60"
MEMORY = "action.interaction={blocks: PM, reach: 2, width: 16}"


def weights(shell):
    (path,) = shell.root.glob("runs/train-action-*/model.safetensors")
    return path.read_bytes()


def checkpointed(shell):
    return max((json.loads(path.read_text())["step"] for path in checkpoint_files(shell, "latest.json")), default=0)


def checkpoint_files(shell, pattern):
    return list(shell.root.glob(f".actorlab/checkpoints/*/{pattern}"))


def until(condition, process, pause=0.1):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(pause)


def workers_of(process):
    workers = []
    for child in family_of(process.pid):
        with suppress(psutil.Error):
            workers += [child] * " ".join(child.cmdline()).startswith("ray::train_in_this_worker")
    assert workers, "No worker is running"
    return workers


def survivors(family):
    alive = [one for one in psutil.wait_procs(family, timeout=90)[1] if one.status() != psutil.STATUS_ZOMBIE]
    for one in alive:
        one.kill()
    return alive


@pytest.fixture(scope="module")
def outage(new_workspace, tmp_path_factory):
    """MLflow's server stops at the first checkpoint, and is started again only when the model has been written."""
    shell, port, store = new_workspace(), free_port(), tmp_path_factory.mktemp("mlflow")
    address = f"http://127.0.0.1:{port}"
    shell.environment |= {
        "MLFLOW_TRACKING_URI": address,
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }

    def serve():
        places = "--backend-store-uri", f"sqlite:///{store}/mlflow.db", "--artifacts-destination", store
        server = shell.start("mlflow", "server", *places, "--host", "127.0.0.1", "--port", port, "--workers", 1)
        wait_for(f"{address}/health", server)
        return server

    server = serve()
    with shell.start(*TRAIN, MEMORY) as training:
        try:
            until(lambda: checkpointed(shell), training)
            worker, *_ = workers_of(training)
            worker.suspend()  # so that it cannot finish before the server is down
            stop(server)
            worker.resume()
            until(lambda: list(shell.root.glob("runs/train-action-*/model.safetensors")), training)
            server = serve()
            shell.printed = training.communicate(timeout=300)[0]
        finally:
            training.kill()
            stop(server)
    shell.code, shell.store = training.returncode, MlflowClient(f"sqlite:///{store}/mlflow.db")
    return shell


def test_an_mlflow_outage_only_delays_logging(outage):
    assert (outage.code, "MLflow is not answering" in outage.printed) == (0, True), outage.printed
    (run,) = outage.store.search_runs([outage.store.get_experiment_by_name("actorlab").experiment_id])
    assert (run.info.status, "actorlab.model_hash" in run.data.tags) == ("FINISHED", True)
    logged = {point.step for point in outage.store.get_metric_history(run.info.run_id, "train/loss")}
    assert logged == set(range(10, STEPS + 1, 10))


def test_a_lost_worker_a_lost_driver_and_sigterm_cost_nothing(new_workspace, outage):
    shell = new_workspace()
    with shell.cold.start(*TRAIN, MEMORY) as first:
        until(lambda: checkpointed(shell), first)
        worker, *_ = workers_of(first)
        until(lambda: checkpoint_files(shell, "state-40"), first, pause=0.005)  # which is now being written
        worker.kill()
        until(lambda: checkpointed(shell) >= 80, first)
        family = family_of(first.pid)[1:]
        workers = workers_of(first)
        first.kill()
    assert survivors(workers) == []

    with shell.cold.start(*TRAIN, MEMORY) as second:
        reached = checkpointed(shell)
        until(lambda: checkpointed(shell) > reached, second)
        family += family_of(second.pid)[1:]
        workers = workers_of(second)
        second.send_signal(signal.SIGTERM)
        second.communicate(timeout=120)
    assert (second.returncode != 0, survivors(workers)) == (True, [])

    assert "Resuming from the checkpoint" in shell(*TRAIN, MEMORY)
    assert weights(shell) == weights(outage)  # which is in another workspace, with the same seed
    (run,) = shell.runs("train-action")
    assert (run.info.status, run.data.metrics["train/restarts"]) == ("FINISHED", 1)
    assert survivors(family) == []  # last, as one of Ray's agents takes a minute to end


def test_two_flows_start_at_once_in_a_new_workspace(new_workspace):
    shell = new_workspace(prepared=False)
    with shell.start("actorlab", "prepare") as first, shell.start("actorlab", "prepare") as second:
        printed = [flow.communicate(timeout=600)[0] for flow in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), printed
    assert [run.info.status for run in shell.runs("prepare")] == ["FINISHED"] * 2
    assert len(list((shell.root / ".actorlab/store").iterdir())) == 2 * 8

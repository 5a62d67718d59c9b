import secrets
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient
from servers import free_port
from services import BUCKET, S3, Mlflow, Postgres, Process, RayNode, require_tools, until

# By default Ray takes 15 s. A node that is merely slow still has 10 s to answer each check.
QUICK_TO_MISS_A_NODE = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "500"}


@pytest.fixture(scope="session")
def s3(shell_in, tmp_path_factory):
    require_tools()
    server = S3(shell_in, tmp_path_factory.mktemp("s3")).start()
    try:
        yield server.wait()
    finally:
        server.kill()


class Cluster:
    """Two Ray nodes that see neither each other's files nor the laptop's workspace."""

    def __init__(self, shell_in, workspace, forking, folder, s3, running):
        self.s3, self._workspace, self._folder, self._jobs = s3, workspace, folder, []
        running.callback(self._kill_jobs)

        def started(service):
            running.callback(service.kill)
            return service.start()

        for name in ("postgres", "mlflow", "head", "worker", "laptops"):
            (folder / name).mkdir()
        self.postgres = started(Postgres(shell_in, folder / "postgres")).wait()
        self.mlflow = started(Mlflow(shell_in, folder / "mlflow", self.postgres, s3))
        port, dashboard = free_port(), free_port()
        # Ray would take 127.0.0.1 to mean the machine's outward address.
        self.address, self.dashboard = f"127.0.0.2:{port}", f"http://127.0.0.1:{dashboard}"
        addresses = s3.environment | {
            "ACTORLAB_STORAGE": f"s3://{BUCKET}/storage",
            "MLFLOW_TRACKING_URI": self.mlflow.address,
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        nodes = addresses | forking | QUICK_TO_MISS_A_NODE
        nodes["RAY_ADDRESS"] = self.address  # or Ray would guess among the machine's clusters
        unseen = workspace.root, folder / "laptops"
        head = "--head", f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={folder}/head/ray"
        head += (f"--ray-client-server-port={free_port()}", "--node-ip-address=127.0.0.2")
        self.head = started(RayNode(shell_in, folder / "head", nodes, [*unseen, folder / "worker"], *head))
        self.head.wait()
        worker = f"--address={self.address}", "--node-ip-address=127.0.0.3"
        self.worker = started(RayNode(shell_in, folder / "worker", nodes, [*unseen, folder / "head"], *worker))
        self.worker.wait()
        self.mlflow.wait()
        self.client = MlflowClient(self.mlflow.address)
        workspace.environment |= addresses | {
            "RAY_API_SERVER_ADDRESS": self.dashboard,
            "ACTORLAB_CACHE": str(folder / "laptops/cache"),
        }

    def new_laptop(self, workspace=None):
        """Jobs are now sent from a copy of this workspace: by default, of one in which nothing has been run."""
        self.laptop = (workspace or self._workspace).copy(
            Path(tempfile.mkdtemp(" laptop", dir=self._folder / "laptops"))
        )
        return self.laptop

    def lose_the_worker(self):
        self.worker.kill()
        until(lambda: self._living_nodes() == 1, self.head.process)

    def restore(self):
        """Undoes whatever faults a test has left."""
        self._kill_jobs()
        for service in (self.s3, self.mlflow, self.worker):
            service.revive()
        (self.worker.cache / "filler").unlink(missing_ok=True)
        until(lambda: self._living_nodes() == 2, self.head.process)

    def submit(self, *command, own_folder=True):
        if own_folder:  # Ray would give jobs with the same files one folder, with the last job's results in it
            (self.laptop.root / "job.txt").write_text(str(len(self._jobs)))
        log = self._folder / f"job-{len(self._jobs)}.log"
        self._jobs.append(Process(self.laptop, log, "ray", "job", "submit", "--working-dir", ".", "--", *command))
        return self._jobs[-1]

    def job(self, *command, code=0, **options):
        return self.submit(*command, **options).end(code)

    def runs(self, flow):
        """Latest first."""
        experiment = self.client.get_experiment_by_name("actorlab").experiment_id
        return self.client.search_runs([experiment], f"tags.`actorlab.flow` = '{flow}'")

    def secrets_written(self):
        """The names of those that are in a log, a run or a result."""
        written = [path.read_bytes() for path in self._folder.rglob("*") if "log" in str(path) and path.is_file()]
        written += [repr(run).encode() for run in self.runs("prepare")]
        written += [self.s3.read(key) for prefix in ("mlflow/", "storage/results/") for key in self.s3.objects(prefix)]
        values = {name: self._workspace.environment[name] for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")}
        return [name for name, value in values.items() if any(value.encode() in content for content in written)]

    def _living_nodes(self):
        token = {"Authorization": f"Bearer {self._workspace.environment['RAY_AUTH_TOKEN']}"}
        answer = requests.get(f"{self.dashboard}/api/v0/nodes", headers=token, timeout=60).json()
        return sum(node["state"] == "ALIVE" for node in answer["data"]["result"]["result"])

    def _kill_jobs(self):
        for job in self._jobs:
            job.kill()


@pytest.fixture(scope="module")
def running_cluster(shell_in, new_workspace, forking, s3):
    laptop = new_workspace(members=True, prepared=False)
    laptop.edit("params.yaml", "    far:", "    # far:")
    laptop.edit("params.yaml", "steps: 600", "steps: 40")
    laptop.edit("params.yaml", "  boxes: detector", "  boxes: detector\n  threshold: 0.05\n  max_people: 3")
    laptop.edit("params.yaml", "steps: 20", "steps: 160\n  workers: 2")
    laptop.edit("params.yaml", "checkpoint_every: 250", "checkpoint_every: 10")
    laptop.edit("params.yaml", "validate_every: 250", "validate_every: 40\n  log_every: 5")
    laptop.edit("params.yaml", "  dropout: 0\n", "  dropout: 0.1\n  interaction: {blocks: PM, reach: 2, width: 16}\n")
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="") as folder, ExitStack() as running:
        cluster = Cluster(shell_in, laptop, forking, Path(folder), s3, running)
        laptop("dvc", "remote", "add", "--default", "storage", f"s3://{BUCKET}/dvc")
        laptop("dvc", "push")
        yield cluster

"""Real S3, PostgreSQL, MLflow and Ray, on loopback. Each can be stopped and started again."""

import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import boto3
import psutil
import pytest
import requests
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from servers import family_of, free_port

TOOLS = Path(sys.prefix) / "tools/bin"
BUCKET = "actorlab"


def until(condition, process=None, seconds=600, pause=0.1):
    """The condition's first true answer."""
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert process is None or process.popen.poll() is None, process.output
        assert time.monotonic() < deadline, process and process.output
        time.sleep(pause)
    return answer


class Process:
    """Its output goes to a file, so that it never waits for a reader."""

    def __init__(self, shell, log, *command):
        self._log = log
        with log.open("ab") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)), cwd=shell.root, env=shell.environment, stdout=file, stderr=file
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def family(self):
        return family_of(self.popen.pid)

    def descendants(self, words):
        found = []
        for one in self.family():
            with suppress(psutil.Error):
                found += [one] * (words in " ".join(one.cmdline()))
        return found

    def kill(self):
        """At once, as a machine that loses its power."""
        for one in self.family() if self.popen.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                one.kill()
        self.popen.wait()

    def end(self, code=0):
        assert self.popen.wait(timeout=900) == code, self.output
        return self.output


class Service:
    def __init__(self, shell, folder, *command):
        self._launch, self.process = (shell, folder / "log", *command), None

    def start(self):
        self.process = Process(*self._launch)
        return self

    def wait(self):
        until(self.answers, self.process, seconds=120)
        return self

    def revive(self):
        if self.process.popen.poll() is not None:
            self.start().wait()

    def kill(self):
        if self.process:
            self.process.kill()


class S3(Service):
    def __init__(self, shell_in, folder):
        port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        }
        servers = "master.port", "volume.port", "filer.port"
        ports = [f"-{name}={free_port()}" for one in servers for name in (one, f"{one}.grpc")]
        super().__init__(
            shell_in(folder, **self.environment),
            folder,
            *(TOOLS / "weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-master.electionTimeout=1s"),
            *("-volume.max=100", "-volume.minFreeSpace=100MiB", "-volume.preStopSeconds=0"),
            *("-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0", "-s3.iam=false"),
        )
        keys = self.environment["AWS_ACCESS_KEY_ID"], self.environment["AWS_SECRET_ACCESS_KEY"]
        self.client = boto3.Session(*keys, region_name="us-east-1").client(
            "s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"], config=Config(retries={"total_max_attempts": 1})
        )

    def answers(self):
        with suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
        return False

    def objects(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return {one["Key"]: one["LastModified"] for page in pages for one in page.get("Contents", ())}

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()


class Postgres(Service):
    def __init__(self, shell_in, folder):
        self.port, shell = free_port(), shell_in(folder)
        self.address = f"postgresql+psycopg2://mlflow@127.0.0.1:{self.port}/postgres"
        as_user = "unshare", "--user", "--map-user=1000"  # it refuses to run as root
        shell(*as_user, TOOLS / "initdb", "--pgdata=data", "--username=mlflow", "--auth=trust", "--no-sync")
        options = "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "", "-F"
        super().__init__(shell, folder, *as_user, TOOLS / "postgres", *options)

    def answers(self):
        return "ready to accept connections" in self.process.output


class Mlflow(Service):
    def __init__(self, shell_in, folder, postgres, s3):
        port = free_port()
        self.address = f"http://127.0.0.1:{port}"
        super().__init__(
            shell_in(folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", **s3.environment),
            folder,
            *("mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"),
            f"--backend-store-uri={postgres.address}",
            f"--artifacts-destination=s3://{BUCKET}/mlflow",
        )

    def answers(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.address}/health", timeout=60).ok
        return False


class RayNode(Service):
    """One core, and a view of the disk in which the `hidden` folders are empty. Its cache has a small disk."""

    def __init__(self, shell_in, folder, environment, hidden, *options):
        for name in ("cache", "tmp"):
            (folder / name).mkdir(parents=True)
        # This file stops a head from asking cloud metadata services.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._cache = folder / "cache"
        own = {"HOME": str(folder), "TMPDIR": str(folder / "tmp"), "ACTORLAB_CACHE": str(self._cache)}
        mounts = [f"mount -t tmpfs none '{one}'" for one in hidden] + ["mount -t tmpfs -o size=64m none cache"]
        agents = f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"
        super().__init__(
            shell_in(folder, **environment, **own),
            folder,
            *("unshare", "--map-root-user", "--mount", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"),
            *("ray", "start", "--block", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000"),
            *agents,
            *options,
        )
        self._starts = 0

    def start(self):
        self._starts += 1
        return super().start()

    def answers(self):
        return self.process.output.count("Ray runtime started") == self._starts

    @property
    def cache(self):
        """As the node sees it."""
        return Path(f"/proc/{self.process.popen.pid}/root{self._cache}")


def require_tools():
    if not (TOOLS / "weed").exists():
        pytest.fail("Run `make test-cluster`, which installs SeaweedFS and PostgreSQL.")

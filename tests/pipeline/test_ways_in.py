"""The command line, `ray job submit` and `mlflow run`."""

import ipaddress
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import pytest
from servers import free_port, stop, wait_for

from actorlab.cli.main import COMMANDS


def test_help_lists_the_commands_and_imports_no_heavy_library(shell_in, tmp_path):
    output = shell_in(tmp_path)(sys.executable, "-X", "importtime", "-c", "import actorlab.cli.main as c; c.main()")
    assert all(f" {name} " in output for name in COMMANDS)
    assert not any(f" {name}\n" in output for name in ("torch", "ray", "mlflow", "numpy"))


def test_mistakes_exit_with_2(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, message in [
        (["prepare"], "not in a workspace"),
        (["init", ".", "--recipe", "nope"], "jhmdb-cpu"),
        (["train_action"], "train-action"),
    ]:
        result = command(*arguments)
        assert (result.code, message in result.err) == (2, True), result.err
    assert command("init", ".").code == 0
    assert "already has params.yaml" in command("init", ".").err
    assert "no dataset" in command("prepare").err


@pytest.mark.slow
def test_ray_job_submit(new_workspace, shell_in, tmp_path):
    shell = new_workspace(prepared=False)  # so that the job fills the store on the cluster
    # A home of its own keeps the token apart, and this file stops Ray from asking cloud metadata services.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    port = free_port()
    head = shell_in(shell.root, HOME=str(tmp_path), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", GLOO_SOCKET_IFNAME="lo")
    head("ray", "get-auth-token", "--generate")
    with tempfile.TemporaryDirectory() as short_path:  # Ray's socket paths must be short
        ports = f"--port={free_port()}", f"--dashboard-port={port}", f"--dashboard-agent-listen-port={free_port()}"
        ray = head.start("ray", "start", "--head", "--block", f"--temp-dir={short_path}", *ports)
        try:
            next(line for line in ray.stdout if "Ray runtime started" in line)
            head.environment["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{port}"
            output = head("ray", "job", "submit", "flows/train_action.py")
        finally:
            stop(ray)
    assert "succeeded" in output
    run = shell.runs("train-action")[0]
    assert (run.info.status, run.data.params["train.steps"]) == ("FINISHED", "20")
    assert run.data.metrics["train/loss"] > 0


@pytest.mark.slow
def test_mlflow_run_and_the_ui(new_workspace):
    shell = new_workspace(prepared=False).cold
    shell("mlflow", "run", ".", "-e", "train-action", "--env-manager", "local", "-P", "train.lr=1e-4")
    run = shell.runs("train-action")[0]
    assert run.data.tags["mlflow.project.entryPoint"] == "train-action"
    assert (run.info.status, run.data.metrics["train/lr"]) == ("FINISHED", pytest.approx(1e-4 * 20 / 50))

    port = free_port()
    ui = shell.start("actorlab", "ui", "--port", port)
    try:
        answer = wait_for(f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={run.info.run_id}", ui)
    finally:
        stop(ui)
    assert answer.json()["run"]["info"]["status"] == "FINISHED"


@pytest.mark.slow
def test_a_private_cluster_keeps_to_loopback(new_workspace):
    shell, hosts, programs = new_workspace().cold, set(), set()
    with shell.start(sys.executable, "flows/train_action.py", "train.workers=2") as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    programs.update(child.cmdline())
                    hosts.update(end.ip for link in child.net_connections() for end in (link.laddr, link.raddr) if end)
            time.sleep(1)
        assert process.returncode == 0, process.stdout.read()
    assert {ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts} == {True}
    assert any(program.endswith("gcs_server") for program in programs)
    assert not any(program.endswith("dashboard.py") for program in programs)

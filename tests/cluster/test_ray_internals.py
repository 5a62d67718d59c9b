"""Each part of Ray's private API that we replace, on a real private cluster. None starts Ray without them."""

import ipaddress
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
import torch
import torch.distributed as dist
from ray._private import ray_constants
from ray._private.node import Node

from actorlab.runtime.ray.cluster import ray_cluster
from actorlab.runtime.ray.internals import private_node
from actorlab.runtime.ray.resources import Resources
from actorlab.runtime.ray.worker_group import run_worker_group


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_the_replaced_names_exist_and_are_put_back_after_an_error():
    def current():
        return ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server, Node.start_monitor, Node.start_log_monitor

    before = current()
    with pytest.raises(KeyboardInterrupt), private_node():
        assert all(ours != rays for ours, rays in zip(current(), before, strict=True))
        raise KeyboardInterrupt
    assert current() == before


@pytest.fixture(scope="module")
def node_processes():
    earlier = set(psutil.Process().children(recursive=True))
    with ray_cluster():
        yield set(psutil.Process().children(recursive=True)) - earlier


@pytest.mark.slow
def test_the_node_listens_on_loopback_only(node_processes):
    hosts = {link.laddr.ip for process in node_processes for link in process.net_connections()}
    assert hosts and all(map(is_loopback, {*hosts, ray.nodes()[0]["NodeManagerAddress"]}))


@pytest.mark.slow
def test_the_node_has_no_api_server_autoscaler_or_log_monitor(node_processes):
    programs = {Path(word).name for process in node_processes for word in process.cmdline()}
    assert "gcs_server" in programs and not programs & {"dashboard.py", "monitor.py", "log_monitor.py"}


@pytest.mark.slow
def test_two_workers_meet_with_no_open_port_and_ctrl_c_stays_pythons(node_processes):
    def meet(config):
        dist.all_reduce(total := torch.ones(()))
        return int(total), [link.laddr.ip for link in psutil.Process().net_connections()]

    handler = signal.getsignal(signal.SIGINT)
    workers, hosts = run_worker_group(meet, {}, Resources(2, False, 1), private=True)
    assert (workers, all(map(is_loopback, hosts))) == (2, True)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "expected"), [("token", "True"), ("disabled", "False")])
def test_token_authentication_is_detected(monkeypatch, mode, expected):
    monkeypatch.setenv("RAY_AUTH_MODE", mode)  # which Ray reads once in each process
    code = "from actorlab.runtime.ray import internals; print(internals.is_token_auth_enabled())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected

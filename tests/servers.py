"""Servers that a test starts, on loopback."""

import socket
import time
from contextlib import suppress

import psutil
import pytest
import requests


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(url, process):
    for _ in range(240):
        assert process.poll() is None, process.stdout.read()
        with suppress(requests.ConnectionError):
            return requests.get(url, timeout=60)
        time.sleep(0.5)
    pytest.fail(f"Nothing answered at {url}")


def stop(process):
    if process.poll() is not None:
        return
    family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
    process.terminate()
    for survivor in psutil.wait_procs(family, timeout=20)[1]:
        survivor.kill()
    process.stdout.close()

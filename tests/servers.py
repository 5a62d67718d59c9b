"""Servers that a test starts, on loopback."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def outward_requests():
    """Yields variables that send HTTP clients to a proxy that passes nothing on, and the list of what they ask it."""
    asked = []

    class Noting(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Noting) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        variables = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        try:
            yield variables | {name.upper(): value for name, value in variables.items()}, asked
        finally:
            proxy.shutdown()


def wait_for(url, process):
    for _ in range(1200):
        assert process.poll() is None, process.stdout.read()
        with suppress(requests.ConnectionError):
            return requests.get(url, timeout=60)
        time.sleep(0.1)
    pytest.fail(f"Nothing answered at {url}")


def family_of(pid):
    """A process and its descendants, with the forks that any of them stands in for."""
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
    for one in family.copy():
        with suppress(psutil.Error, KeyError, OSError):
            link = Path(one.environ()["FORK_SERVER"]).with_name(str(one.pid))
            family += family_of(int(link.readlink().name))
    return family


def stop(process):
    if process.poll() is not None:
        return
    family = family_of(process.pid)
    process.terminate()
    for survivor in psutil.wait_procs(family, timeout=20)[1]:
        survivor.kill()
    process.stdout.close()

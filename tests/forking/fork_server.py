"""Imports the heavy libraries once, and forks a process for each script that `sitecustomize.py` hands over.

A fork takes the streams, environment, folder and mounts of its stand-in, and dies with it.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from actorlab.core.garbage import reduce_gc_overhead

# What the commands import only when they need it.
IMPORTED_LATE = (
    "actorlab.data.checks",
    "actorlab.models.detection.rcnn.network",
    "actorlab.runtime.ray.prediction",
    "actorlab.runtime.dvc.remote",
    "actorlab.runtime.ray.worker_group",
    "actorlab.training.loop",
    "dulwich.porcelain",
    "dvc.cli.parser",
    "dvc.repo",
    "dvc.repo.reproduce",
    "matplotlib.figure",
    "mlflow.pyfunc",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "networkx",
    "ray.dashboard.modules.job.job_supervisor",
    "ray.scripts.scripts",
    "scmrepo.git",
    "timm",
)


def preload():
    """Returns the variables that the imports have set."""
    before = dict(os.environ)
    reduce_gc_overhead()
    main = importlib.import_module("actorlab.cli.main")
    for name in main.COMMANDS.keys() - {"export"}:  # ONNX is slow to import
        main.load_command(name)
    for name in IMPORTED_LATE:
        importlib.import_module(name)
    gc.freeze()
    return dict(os.environ.items() - before.items())


def next_fork(listener):
    """Returns only in a fork, with its stand-in's connection. The server ends when its input is closed."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
        with suppress(ChildProcessError):  # collect those that have ended
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def watch(pid, connection, link):
    """Tells the stand-in how the script ended, or kills the script if the stand-in ends first."""

    def kill_when_alone():
        select.select([connection], [], [])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_alone, daemon=True).start()
    link.symlink_to(str(pid))
    connection.sendall(b"%d\n" % pid)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    link.unlink()
    connection.sendall(b"%d\n" % code)


def take_the_place_of(pid, argv, path, environment):
    os.setsid()  # Ray kills a worker's whole process group
    for kind in ("user", "mnt"):
        if not (theirs := Path(f"/proc/{pid}/ns/{kind}")).samefile(f"/proc/self/ns/{kind}"):
            with theirs.open() as namespace:
                os.setns(namespace)
    os.chdir(Path(f"/proc/{pid}/cwd").readlink())
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[:] = argv, [str(Path(argv[0]).resolve().parent), *path]

    # These have read the server's environment.
    tempfile.tempdir = None
    importlib.reload(sys.modules["ray._private.ray_constants"])
    sys.modules["ray._raylet"].Config.initialize("")
    if argv[0].endswith("default_worker.py"):  # Ray would set OMP_NUM_THREADS before torch is imported
        sys.modules["torch"].set_num_threads(1)


def run_script():
    """Runs it and exits as Python does, short of taking every module apart."""
    code = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        traceback.print_exc()
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(code)


def serve(folder):
    defaults = preload()
    sys.modules["ray._raylet"].setproctitle("fork server")  # the first call needs the environment as it began
    listener = socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)
    print("Ready")
    os.dup2(2, 1)  # nobody reads the pipe any more
    with next_fork(listener) as connection:
        streams = socket.recv_fds(connection, 1, 3)[1]
        request = json.loads(connection.makefile().readline())
        if pid := os.fork():
            try:
                watch(pid, connection, folder / str(request["pid"]))
            finally:
                os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    take_the_place_of(**request | {"environment": defaults | request["environment"]})
    run_script()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))

"""Loader processes, which decode and crop clips for the process that runs a network.

A loader is sent a video's address, times and boxes, and answers with pixels. It holds no network and no table, and
never imports torch, so the same few processes serve a run's training, validation and scoring alike.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import groupby
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from types import ModuleType

import cv2
import numpy as np

from actorlab.video.clips import Cropper, CropRequest, crop_clip, crop_in_process
from actorlab.video.store import SequentialVideo, clear_frame_cache

_starting = threading.Lock()


@cache
def get_cropper(loaders: int) -> Cropper:
    """Cuts clips in this many loader processes. They start when first needed, and last as long as this process."""
    cv2.setNumThreads(1)  # crops are too small to gain from threads
    return _Pool(loaders).cut if loaders else crop_in_process


class _Pool:
    """Each loader has a thread here, which waits for its answers without holding the GIL."""

    def __init__(self, loaders: int) -> None:
        # The server imports this module once, in the background, and its loaders share that memory.
        forkserver.set_forkserver_preload([__name__])
        forkserver.ensure_running()
        self._threads, self._of_thread = ThreadPoolExecutor(loaders, "loader"), threading.local()

    def cut(self, cuts: Sequence[CropRequest]) -> None:
        jobs: list[list[CropRequest]] = []
        for video, run in groupby(cuts, lambda one: one.video):
            clips = list(run)  # in order of time they share frames, so one loader takes all of them
            jobs += [clips] if isinstance(video, SequentialVideo) else [[one] for one in clips]
        list(self._threads.map(self._run, jobs))

    def _run(self, cuts: list[CropRequest]) -> None:
        loader = vars(self._of_thread).pop("loader", None) or _Loader()
        try:
            failure = loader.fill(cuts)
        except (EOFError, ConnectionError) as error:  # the next job starts another
            raise RuntimeError(f"A loader process died while it was reading {cuts[0].video}.") from error
        self._of_thread.loader = loader
        if failure:
            raise failure


class _Loader:
    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        self._connection, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs, _starting, _main_module_hidden():
            process.start()
        # At exit Python waits for our thread before it ends the loader, which may be waiting for S3.
        threading._register_atexit(process.terminate)  # type: ignore[attr-defined]

    def fill(self, cuts: list[CropRequest]) -> Exception | None:
        """Returns what the loader raised, if anything."""
        self._connection.send([(one.video, one.seconds, one.boxes, one.size, one.flip) for one in cuts])
        if failure := self._connection.recv():
            return failure
        with _socket_of(self._connection) as pixels:
            for crop in (crop for one in cuts for crop in one.crops):
                missing = crop.reshape(-1, copy=False).data
                while missing:
                    if not (count := pixels.recv_into(missing, flags=socket.MSG_WAITALL)):
                        raise EOFError
                    missing = missing[count:]
        return None


def _serve(connection: Connection) -> None:
    """A loader's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for its parent, which may go on
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
    with _socket_of(connection) as pixels, suppress(EOFError, ConnectionError):
        while job := connection.recv_bytes():
            try:  # unpickling opens the videos, which may fail too
                clips = _cut_all(pickle.loads(job))
            except Exception as error:
                connection.send(error)
                continue
            connection.send(None)
            while clips:
                pixels.sendall(clips.pop(0).data)


def _cut_all(job: list[tuple]) -> list[np.ndarray]:
    if not isinstance(job[0][0], SequentialVideo):
        clear_frame_cache()  # the validation that needed them is over
    return [crop_clip(*arguments) for arguments in job]


def _exit_with_parent() -> None:
    """However that ends, and whatever this process is waiting for."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _socket_of(connection: Connection) -> socket.socket:
    """Pixels go straight into their batch, where a `Connection` would copy them twice more."""
    raw = socket.socket(fileno=os.dup(connection.fileno()))
    raw.setblocking(True)  # whatever default timeout a library has set
    return raw


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Python runs the main script again in each new process, which for a flow would import torch, Ray and MLflow."""
    main, without_file = sys.modules["__main__"], ModuleType("__main__")
    vars(without_file).update(vars(main), __spec__=None, __file__=None)
    sys.modules["__main__"] = without_file
    try:
        yield
    finally:
        sys.modules["__main__"] = main

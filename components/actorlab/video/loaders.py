"""Loader processes, which decode and crop clips for the process that runs a network.

A loader receives a video's path, times and boxes, and answers with pixels. It holds no network and no table, and never
imports torch, so the same few processes serve a run's training, validation and scoring alike.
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

_start_lock = threading.Lock()


@cache
def get_cropper(loaders: int) -> Cropper:
    """Return a `Cropper` that uses this many loader processes, or this process if the number is 0.

    The loaders start when they are first needed, and last as long as this process.
    """
    cv2.setNumThreads(1)  # crops are too small to gain from threads
    return _LoaderPool(loaders).crop if loaders else crop_in_process


class _LoaderPool:
    """A pool of loaders. Each has a thread in this process, which waits for its answers without holding the GIL."""

    def __init__(self, loaders: int) -> None:
        # The server imports this module once, in the background, and its loaders share that memory.
        forkserver.set_forkserver_preload([__name__])
        forkserver.ensure_running()
        self._threads, self._local = ThreadPoolExecutor(loaders, "loader"), threading.local()

    def crop(self, requests: Sequence[CropRequest]) -> None:
        """Fill the requests in parallel, and wait for all of them."""
        jobs: list[list[CropRequest]] = []
        for video, run in groupby(requests, lambda one: one.video):
            clips = list(run)  # sequential clips share frames, so one loader takes all of them
            jobs += [clips] if isinstance(video, SequentialVideo) else [[one] for one in clips]
        list(self._threads.map(self._run, jobs))

    def _run(self, requests: list[CropRequest]) -> None:
        loader = vars(self._local).pop("loader", None) or _Loader()
        try:
            failure = loader.fill(requests)
        except (EOFError, ConnectionError) as error:  # the next job starts another
            raise RuntimeError(f"A loader process died while it was reading {requests[0].video}.") from error
        self._local.loader = loader
        if failure:
            raise failure


class _Loader:
    """One loader process, and the connection to it."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        self._connection, child_end = context.Pipe()
        process = context.Process(target=_serve, args=(child_end,), daemon=True)
        with child_end, _start_lock, _main_module_hidden():
            process.start()
        # At exit Python waits for our thread before it ends the loader, which may be waiting for S3.
        threading._register_atexit(process.terminate)  # type: ignore[attr-defined]

    def fill(self, requests: list[CropRequest]) -> Exception | None:
        """Have the loader fill the requests. Return the exception that it raised, if any."""
        self._connection.send([(one.video, one.seconds, one.boxes, one.size, one.flip) for one in requests])
        if failure := self._connection.recv():
            return failure
        with _socket_of(self._connection) as pixels:
            for crop in (crop for one in requests for crop in one.crops):
                missing = crop.reshape(-1, copy=False).data
                while missing:
                    if not (count := pixels.recv_into(missing, flags=socket.MSG_WAITALL)):
                        raise EOFError
                    missing = missing[count:]
        return None


def _serve(connection: Connection) -> None:
    """Answer requests until the connection closes. This is a loader's main function."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and may carry on
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
    with _socket_of(connection) as pixels, suppress(EOFError, ConnectionError):
        while job := connection.recv_bytes():
            try:  # unpickling opens the videos, which may fail too
                clips = _crop_all(pickle.loads(job))
            except Exception as error:
                connection.send(error)
                continue
            connection.send(None)
            while clips:
                pixels.sendall(clips.pop(0).data)


def _crop_all(job: list[tuple]) -> list[np.ndarray]:
    if not isinstance(job[0][0], SequentialVideo):
        clear_frame_cache()  # the validation that needed them is over
    return [crop_clip(*arguments) for arguments in job]


def _exit_with_parent() -> None:
    """Exit when the parent does, however it ends and whatever this process is waiting for."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _socket_of(connection: Connection) -> socket.socket:
    """Open a connection's raw socket, so that pixels go straight into their batch without two more copies."""
    raw = socket.socket(fileno=os.dup(connection.fileno()))
    raw.setblocking(True)  # whatever default timeout a library has set
    return raw


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Stop Python from running the main script again in a new process, which would import torch, Ray and MLflow."""
    main, without_file = sys.modules["__main__"], ModuleType("__main__")
    vars(without_file).update(vars(main), __spec__=None, __file__=None)
    sys.modules["__main__"] = without_file
    try:
        yield
    finally:
        sys.modules["__main__"] = main

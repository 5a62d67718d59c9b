"""Hands this process's script to the fork server, and stands in for it. Python imports this file when it starts."""

import json
import os
import re
import signal
import socket
import sys

# Commands, and Ray's workers. Servers start as usual.
FORKED = r"\S*(bin/actorlab|bin/dvc|bin/ray job|flows/\w+\.py|workers/(default|setup)_worker\.py)( |$)"


def hand_over(address):
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"."], [0, 1, 2])
    request = {"pid": os.getpid(), "argv": sys.argv, "path": sys.path, "environment": dict(os.environ)}
    server.sendall(json.dumps(request).encode() + b"\n")
    answers = server.makefile()
    pid = int(answers.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    code = int(answers.readline())
    os._exit(code if code >= 0 else 128 - code)


if "FORK_SERVER" in os.environ and re.search(FORKED, " ".join(sys.argv[:2])):
    try:
        hand_over(os.environ["FORK_SERVER"])
    except Exception as error:  # Python would report it, and then run the script after all
        sys.exit(f"The fork server did not answer: {error!r}")

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from actorlab.core.atomic import SCRATCH_PREFIX, atomic_write


def test_writers_of_one_folder_neither_fail_nor_mix(tmp_path):
    def write(number):
        with atomic_write(tmp_path / "result") as draft:
            draft.mkdir()
            for name in "abcdefgh":
                (draft / name).write_text(str(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(200)))
    contents = [path.read_text() for path in (tmp_path / "result").iterdir()]
    assert (len(contents), len(set(contents)), len(list(tmp_path.iterdir()))) == (8, 1, 1)


WRITER = """
import pathlib, sys
from actorlab.core.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(draft, flush=True)
    input()
"""


def test_a_writer_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    def start(name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        writer = subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / name], **pipes)
        assert writer.stdout.readline().endswith(f"{name}\n")
        return writer

    others = {".partial-download", f"{SCRATCH_PREFIX}0_another-host", f"{SCRATCH_PREFIX}0_another-host.lock"}
    for name in others:
        (tmp_path / name).touch()
    with start("alive") as alive, start("killed") as killed:
        killed.kill()
        killed.wait()
        with atomic_write(tmp_path / "rerun") as draft:
            draft.write_text("whole")
        alive.communicate("\n")
    assert {path.name for path in tmp_path.iterdir()} == {"alive", "rerun", *others}

"""A workspace away from its repository: in a job's own folder, or on the node of a sweep's trial. It has no videos."""

import atexit
import json
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ruamel.yaml import YAML

from actorlab.core.atomic import atomic_write, scratch_folder
from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath
from actorlab.pipeline.stage import RECORD
from actorlab.pipeline.stages import STAGES, get_stage
from actorlab.runtime.dvc.data import DataVersion, tracked_hash
from actorlab.runtime.environment import SET_STORAGE_HINT, shared_storage
from actorlab.runtime.layout import DATA, EXTERNAL, SHIPPED, locked
from actorlab.video.media import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

log = logging.getLogger(__name__)


def pull_inputs(root: Path) -> None:
    """Give a job's folder the labels that data.dvc names, and the results that dvc.lock names."""
    from actorlab.runtime.dvc.remote import NO_REMOTE, DvcRemote

    if shared_storage() is None:
        raise UserError(f"A job with --working-dir has a folder that does not last. {SET_STORAGE_HINT}")
    with locked(root, "inputs"):  # Ray gives jobs with the same files the same folder
        if (root / SHIPPED).exists():
            return
        if (remote := DvcRemote.from_workspace(root)) is None:
            raise UserError(NO_REMOTE)
        remote.require_access()
        if (data_hash := tracked_hash(root)) is None or (files := remote.list_files(data_hash)) is None:
            raise UserError(f"The data is not in {remote}. Run `dvc add data` and `dvc push`.")
        remote.pull({name: md5 for name, md5 in files.items() if not _is_video_or_frame(Path(name))}, root / DATA)
        for output, folder_hash in _locked_outputs(root):
            if (listing := remote.list_files(folder_hash)) is None:
                log.warning("dvc.lock names a version of %s that `dvc push` has not sent.", output)
                continue
            with atomic_write(root / output) as draft:
                remote.pull(listing, draft)
                os.utime(draft / RECORD, (0, 0))  # so that a later job's result counts as the newer
        _note(root, data_hash, files)


def pack(root: Path, data: DataVersion, destination: RemotePath) -> None:
    """Upload a workspace's code, its labels and its stages' results."""
    names = {str(path.relative_to(root / DATA)): md5 for path, md5 in data.files.items()}
    labels = [root / DATA / name for name in names if not _is_video_or_frame(Path(name))]
    folders = [
        folder for name, output in _results().items() for folder in (root / output, *root.glob(f"runs/{name}-*"))
    ]
    results = [path for folder in folders for path in folder.rglob("*")]
    with scratch_folder() as scratch:
        for path in filter(Path.is_file, {*_source_files(root), *labels, *results}):
            (link := scratch / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        (scratch / SHIPPED).unlink(missing_ok=True)
        _note(scratch, data.hash, names)
        destination.upload(scratch)


@cache
def unpacked(packed: RemotePath) -> Path:
    """Download what `pack` uploaded, once in a process, and return its root."""
    scratch = tempfile.mkdtemp(prefix="actorlab-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    packed.download(root := Path(scratch, "workspace"))
    return root


def _source_files(root: Path) -> list[Path]:
    if (root / SHIPPED).exists():
        return list(root.rglob("*"))
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    names = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout.split(b"\0")
    return [root / os.fsdecode(name) for name in names]


def _is_video_or_frame(name: Path) -> bool:
    return name.suffix.lower() in VIDEO_EXTENSIONS | IMAGE_EXTENSIONS and name.parts[0] != EXTERNAL


def _locked_outputs(root: Path) -> Iterator[tuple[str, str]]:
    stages = YAML(typ="safe").load(root / "dvc.lock").get("stages", {}) if (root / "dvc.lock").exists() else {}
    for name, output in _results().items():
        yield from ((output, one["md5"]) for one in stages.get(name, {}).get("outs", ()) if one["path"] == output)


def _results() -> dict[str, str]:
    """Return the output of each stage whose result later stages read. They read no report."""
    outputs = {name: get_stage(name).output for name in STAGES}
    return {name: output for name, output in outputs.items() if output and not output.startswith("reports/")}


def _note(root: Path, data_hash: str, files: dict[str, str]) -> None:
    with atomic_write(root / SHIPPED) as draft:
        draft.write_text(json.dumps({"hash": data_hash, "files": files}))

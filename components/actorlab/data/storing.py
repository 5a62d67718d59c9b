"""Writing an import into a dataset's folder, whole or not at all."""

import filecmp
import shutil
from pathlib import Path

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import Problem, refuse_if_any
from actorlab.core.progress import progress_bar
from actorlab.data.adjusting import with_columns
from actorlab.data.dataset import MANIFEST, Dataset

Copies = dict[Path, Path]  # from a path inside the dataset to the file to copy there


def plan_copies(new: Dataset, old: Dataset | None, video_folder: Path, folder: Path) -> tuple[Dataset, Copies]:
    """Give the videos paths inside the dataset, so that it can be versioned and moved. No file is ever replaced."""
    inside = video_folder.resolve().is_relative_to(folder.resolve())
    home = video_folder.resolve().relative_to(folder.resolve()) if inside else Path("videos")
    path_of = dict(zip(old.videos.video, old.videos.path, strict=True)) if old else {}
    owner_of = {path: name for name, path in path_of.items()}
    paths, copies, problems = [], {}, []
    for name, media in new.media(video_folder).items():
        path = Path(path_of.get(name) or home / media.path.relative_to(video_folder))
        paths.append(path.as_posix())
        if (owner := owner_of.get(path.as_posix(), name)) != name:
            found, fix = f"{name} is {owner} in the dataset", "name it alike in both imports, or rename the file."
            problems.append(Problem(str(media.path), None, found, "One file has two names", fix))
        for source in media.files():
            target = path / source.name if media.path.is_dir() else path
            if not (folder / target).exists() and not (folder / target).parent.is_file():
                copies[target] = source
            elif not (folder / target).is_file() or not filecmp.cmp(source, folder / target):
                fix = "rename it if it is another video. To replace the dataset's, remove that file first."
                cause = "The dataset has a different video of the same name"
                problems.append(Problem(str(source), None, f"differs from {folder / target}", cause, fix))
    refuse_if_any(problems, f"Nothing was added to {folder}.")
    return with_columns(new, path=paths), copies


def write_dataset(dataset: Dataset, copies: Copies, folder: Path) -> None:
    """Everything slow happens beside the folder; then the files are moved in, the manifest last."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder if folder.exists() else folder.parent
    with scratch_folder(beside) as scratch:
        with progress_bar("Copying videos", len(copies), "file") as bar:
            for target, source in copies.items():
                (scratch / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, scratch / target)
                bar.update()
        dataset.save(scratch)
        for name in [*copies, *(Path(f"{table}.parquet") for table in dataset.tables()), Path(MANIFEST)]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)

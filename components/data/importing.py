"""Turning what an importer read into a dataset folder."""

import shutil
from dataclasses import replace
from pathlib import Path

from actorlab.components.data.dataset import MANIFEST, Dataset
from actorlab.components.errors import UserError
from actorlab.components.progress import progress_bar


def require_vacant(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        raise UserError(f"{folder} already holds a dataset. Import into another folder, or remove that one first.")


def save_with_videos(dataset: Dataset, video_folder: Path, folder: Path) -> None:
    """Copy the videos in, unless they are there already, so that the dataset can be versioned and moved."""
    already_inside = video_folder.resolve().is_relative_to(folder.resolve())
    home = video_folder.resolve().relative_to(folder.resolve()) if already_inside else Path("videos")
    paths = [home / Path(source).relative_to(video_folder) for source in dataset.videos.path]
    if not already_inside:
        with progress_bar("Copying videos", len(paths), "video") as bar:
            for source, path in zip(dataset.videos.path, paths, strict=True):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / path)
                bar.update()
    replace(dataset, videos=dataset.videos.assign(path=[path.as_posix() for path in paths])).save(folder)

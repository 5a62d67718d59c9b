"""Finds the videos that labels name in the user's folder, and probes them."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePosixPath

from actorlab.core.errors import Problem
from actorlab.video.media import COMMON_VIDEO_EXTENSIONS, IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, Media, is_image
from actorlab.video.probe import EVERY_FRAME, VideoInfo, probe_videos
from actorlab.video.source import frame_step, numbered_frames

OR_SKIP = "or leave such videos out with --skip-bad-videos."
# What labelling tools call their files and folders, which says nothing of the video.
EXPORT_NAME = re.compile(
    r"annotations?|export|gt|labels?|train|val|valid|test|default|instances(_\w+)?|obj_\w+_data|job[-_ ]?\d+(\D.*)?",
    re.IGNORECASE,
)
COPY_OR_JOB_SUFFIX = re.compile(r"[-_ ]job[-_ ]?\d+$| ?\(\d+\)$", re.IGNORECASE)

# What MOTChallenge calls the folder of a sequence's frames.
FRAMES_FOLDER = "img1"
FileIndex = dict[str, list[tuple[Path, Path]]]  # from a canonical name to each such file and its folder

log = logging.getLogger(__name__)


@dataclass
class VideoIndex:
    """The user's folder of videos. An importer opens the videos that its labels name, which fills `opened`.

    Faults are collected in `problems` and not raised, so that they are reported together with those of the labels.
    """

    folder: Path
    dataset_folder: Path  # its own copies are not candidates, if it lies inside `folder`
    fps: float | None = None  # of folders of frames
    skip_bad: bool = False  # put missing and unreadable videos in `left_out`, and not in `problems`
    opened: dict[str, VideoInfo] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    _indexes: dict[bool, FileIndex] = field(default_factory=dict)

    def candidates(self, names: Collection[str], stills: bool = False) -> dict[str, list[Path]]:
        """Return the files or folders of frames that match each name best. With `stills`, images are searched."""
        if stills not in self._indexes:
            self._indexes[stills] = _index_files(self.folder, stills, self.dataset_folder)
        return _find_candidates(names, self._indexes[stills])

    def infer_video_name(self, names: Sequence[str]) -> str:
        """Infer the video of an export that names none, from the names of the export and its enclosing folders."""
        informative = [name for name in names if not EXPORT_NAME.fullmatch(name)]
        spellings = [canonical_name(one) for name in informative for one in (name, COPY_OR_JOB_SUFFIX.sub("", name))]
        found = self.candidates([*spellings, stem := canonical_name(names[0])])
        if video := next((name for name in spellings if found[name]), None):
            return video
        if any(path.is_file() for path in found[stem]):  # such as val.txt for val.mp4
            return stem
        own = [name for name in names[:-1] if name in informative]
        videos = [name for name, paths in self._indexes[False].items() if paths]
        if len(videos) == 1 and not own:
            log.warning("The labels do not name their video, so they are read as those of %s.", videos[0])
            return videos[0]
        return canonical_name([*own, *informative, *names][0])

    def picture_numbers(self, name: str) -> list[int]:
        """Return the numbers in the file names of an opened folder of frames, or [] for a video file."""
        media = self.opened[name].media
        return list(numbered_frames(media)) if media.path.is_dir() else []

    def frame_count(self, name: str) -> int:
        """Return the frame count of a video that was opened by frame, or else 0.

        For a folder of every nth frame, this includes the frames that it lacks.
        """
        info = self.opened.get(name)
        if not info or not info.timeline:
            return 0
        if info.media.fps and frame_step(self.picture_numbers(name)) > 1:
            return round(info.duration * info.media.fps)
        return len(info.timeline.starts)

    def open_by_time(self, last_labels: Mapping[str, float]) -> None:
        """Open videos whose labels are in seconds, given each one's last time. Only a size and a length are needed."""
        self._open(last_labels, {}, stills=False)

    def open_by_frame(self, names: Iterable[str], rates: Mapping[str, float] | None = None) -> None:
        """Open videos whose labels count frames, reading every frame's time. `rates` are for folders of frames."""
        self._open(dict.fromkeys(names, EVERY_FRAME), rates or {}, stills=False)

    def open_stills(self, names: Iterable[str]) -> None:
        """Open still images."""
        self._open(dict.fromkeys(names, 0), {}, stills=True)

    def length_problems(self, frame_counts: Mapping[str, int], whole: bool) -> Iterator[Problem]:
        """Report the videos that have fewer frames than are labelled.

        If the labels cover the `whole` video, also report those with so many that they must have a higher rate. One
        frame may be missing, because frame dumps often repeat the last.
        """
        for name, info in self.opened.items():
            if info.timeline and (labelled := frame_counts.get(name)):
                pictures, count = len(info.timeline.starts), self.frame_count(name)
                if count + 1 < labelled or (whole and pictures > 1.1 * labelled + 2):
                    found = f"{count} frames, but {labelled} are labelled"
                    fix = "use the video that was labelled, uncut and at its own frame rate."
                    yield Problem(str(info.media.path), None, found, "A video's length does not match its labels", fix)

    def _open(self, last_labels: Mapping[str, float], rates: Mapping[str, float], stills: bool) -> None:
        candidates = self.candidates(last_labels, stills)
        uses = Counter(path for paths in candidates.values() for path in paths)
        media = {}
        for name, paths in candidates.items():
            if not paths:
                fix = f"point --videos at the folder that holds them (subfolders are searched), {OR_SKIP}"
                self._report_missing(
                    name, "no file was found", Problem(str(self.folder), None, name, "A video is missing", fix)
                )
            elif len(paths) > 1 or uses[paths[0]] > 1:
                found = f"{name} could be {' or '.join(map(str, paths))}"
                fix = "keep one file for each video, in the folders that its name in the labels gives."
                self.problems.append(
                    Problem(
                        str(self.folder),
                        None,
                        found,
                        "A name matches several files, or a file matches several names",
                        fix,
                    )
                )
            else:
                media[name] = Media(paths[0], (self.fps or rates.get(name)) if paths[0].is_dir() else None)
        readable, unreadable = probe_videos(media, last_labels)
        self.opened |= readable
        for name, error in unreadable.items():
            self._report_missing(
                name, error.reason, error.as_problem(f"replace the file with an undamaged copy, {OR_SKIP}")
            )

    def _report_missing(self, name: str, reason: str, problem: Problem) -> None:
        if self.skip_bad:
            self.left_out[name] = reason
        else:
            self.problems.append(problem)


def canonical_name(name: str) -> str:
    """Return a video's name with forward slashes, no extension, and NFC accents (macOS stores them otherwise)."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in VIDEO_EXTENSIONS | IMAGE_EXTENSIONS else path)


def _index_files(folder: Path, stills: bool, avoid: Path) -> FileIndex:
    """Index the images under `folder`, or else its videos and folders of frames."""
    by_name: FileIndex = defaultdict(list)
    for path, known_as in _walk(folder, stills, avoid.resolve()):
        by_name[canonical_name(known_as.name)].append((path, known_as.parent))
    return by_name


def _find_candidates(names: Collection[str], by_name: FileIndex) -> dict[str, list[Path]]:
    """For each name, return the files of that name whose folders agree best with it."""
    wanted = {name: PurePosixPath(canonical_name(name)) for name in names}
    named_folders = {name.parent.name for name in wanted.values()} - {""}
    present = {parent.name for files in by_name.values() for _, parent in files} - {""}
    return {name: _best_matches(parts, by_name[parts.name], named_folders, present) for name, parts in wanted.items()}


def _walk(folder: Path, stills: bool, avoid: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each image, or each video and folder of frames, with the path that gives it its name."""
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and Path(parent, name).resolve() != avoid)
        here, paths = Path(parent), [Path(parent, file) for file in sorted(files)]
        if stills:
            yield from ((path, path) for path in paths if is_image(path))
            continue
        yield from ((path, path) for path in paths if path.suffix.lower() in VIDEO_EXTENSIONS)
        if any(map(is_image, paths)):
            yield here, here.absolute().parent if here.name == FRAMES_FOLDER else here.absolute()


def _best_matches(
    name: PurePosixPath, files: list[tuple[Path, Path]], named_folders: set[str], present: set[str]
) -> list[Path]:
    """Rank files by matching folders.

    A video then wins over its dumped frames, and a common format over a recorder's.
    """
    ranks = {}
    for path, parent in files:
        pairs = zip(reversed(name.parent.parts), reversed(parent.parts), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        # sit/01.mp4 never matches run/01, if the labels know of sit/ or the disk has run/.
        if shared or not (parent.name in named_folders or name.parent.name in present):
            suffix = path.suffix.lower()
            ranks[path] = shared, suffix in VIDEO_EXTENSIONS, suffix in COMMON_VIDEO_EXTENSIONS
    return [path for path, rank in ranks.items() if rank == max(ranks.values())]

"""The user's folder of videos, as importers see it."""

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
COPY_OR_JOB = re.compile(r"[-_ ]job[-_ ]?\d+$| ?\(\d+\)$", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass
class VideoIndex:
    """Faults are gathered, not raised, so that they are reported along with those of the labels."""

    folder: Path
    dataset_folder: Path  # its own copies are not candidates, if it lies inside `folder`
    fps: float | None = None
    skip_bad: bool = False
    footage: dict[str, VideoInfo] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    _indexes: dict[bool, FileIndex] = field(default_factory=dict)

    def candidates(self, names: Collection[str], stills: bool = False) -> dict[str, list[Path]]:
        if stills not in self._indexes:
            self._indexes[stills] = index_files(self.folder, stills, self.dataset_folder)
        return find_candidates(names, self._indexes[stills])

    def named_after(self, names: Sequence[str]) -> str:
        """The video of an export that does not name one, given the names of the export and the folders around it."""
        telling = [name for name in names if not EXPORT_NAME.fullmatch(name)]
        spellings = [canonical_name(one) for name in telling for one in (name, COPY_OR_JOB.sub("", name))]
        found = self.candidates(spellings)
        if video := next((name for name in spellings if found[name]), None):
            return video
        own = [name for name in names[:-1] if name in telling]
        videos = [name for name, paths in self._indexes[False].items() if paths]
        if len(videos) == 1 and not own:
            log.warning("The labels do not name their video, so they are read as those of %s.", videos[0])
            return videos[0]
        return canonical_name([*own, *telling, *names][0])

    def picture_numbers(self, name: str) -> list[int]:
        """The numbers in the names of a video's pictures, if it was opened and is a folder of frames."""
        media = self.footage[name].media
        return list(numbered_frames(media)) if media.path.is_dir() else []

    def frame_count(self, name: str) -> int:
        """Of a video that was opened by frame, or 0. A folder of every nth frame counts those that it lacks too."""
        footage = self.footage.get(name)
        if not footage or not footage.timeline:
            return 0
        if footage.media.fps and frame_step(self.picture_numbers(name)) > 1:
            return round(footage.duration * footage.media.fps)
        return len(footage.timeline.starts)

    def open_by_time(self, last_labels: Mapping[str, float]) -> None:
        """For labels in seconds, which need only each video's size and length."""
        self._open(last_labels, {}, stills=False)

    def open_by_frame(self, names: Iterable[str], rates: Mapping[str, float] | None = None) -> None:
        """For labels by frame number, which need every frame's time. `rates` are those of folders of frames."""
        self._open(dict.fromkeys(names, EVERY_FRAME), rates or {}, stills=False)

    def open_stills(self, names: Iterable[str]) -> None:
        self._open(dict.fromkeys(names, 0), {}, stills=True)

    def wrong_lengths(self, frame_counts: Mapping[str, int], whole: bool) -> Iterator[Problem]:
        """Videos with too few frames or, where the labels cover them `whole`, with the many of a higher rate.

        Frame dumps often repeat the last frame, so one may lack.
        """
        for name, footage in self.footage.items():
            if footage.timeline and (labelled := frame_counts.get(name)):
                pictures, count = len(footage.timeline.starts), self.frame_count(name)
                if count + 1 < labelled or (whole and pictures > 1.1 * labelled + 2):
                    found = f"{count} frames, but {labelled} are labelled"
                    fix = "use the video that was labelled, whole and at its own frame rate."
                    yield Problem(str(footage.media.path), None, found, "A video's length is not its labels'", fix)

    def _open(self, last_labels: Mapping[str, float], rates: Mapping[str, float], stills: bool) -> None:
        candidates = self.candidates(last_labels, stills)
        claims = Counter(path for paths in candidates.values() for path in paths)
        media = {}
        for name, paths in candidates.items():
            if not paths:
                fix = f"point --videos at the folder that holds them (subfolders are searched), {OR_SKIP}"
                self._miss(name, "no file was found", Problem(str(self.folder), None, name, "A video is missing", fix))
            elif len(paths) > 1 or claims[paths[0]] > 1:
                found = f"{name} could be {' or '.join(map(str, paths))}"
                fix = "keep one file for each video, in the folders that its name gives."
                self.problems.append(Problem(str(self.folder), None, found, "Names and files do not pair up", fix))
            else:
                media[name] = Media(paths[0], (self.fps or rates.get(name)) if paths[0].is_dir() else None)
        sound, unreadable = probe_videos(media, last_labels)
        self.footage |= sound
        for name, error in unreadable.items():
            self._miss(name, error.reason, error.as_problem(f"replace the file with a whole copy, {OR_SKIP}"))

    def _miss(self, name: str, reason: str, problem: Problem) -> None:
        if self.skip_bad:
            self.left_out[name] = reason
        else:
            self.problems.append(problem)


# JOINED: Finding the files that labels name.

# What MOTChallenge calls the folder of a sequence's frames.
FRAMES_FOLDER = "img1"
FileIndex = dict[str, list[tuple[Path, Path]]]  # from a bare name to each such file, and the folder around it


def canonical_name(name: str) -> str:
    """A video's name with forward slashes, no extension, and accents spelled one way (macOS has another)."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in VIDEO_EXTENSIONS | IMAGE_EXTENSIONS else path)


def index_files(folder: Path, stills: bool, avoid: Path) -> FileIndex:
    """The images under `folder`, or else its videos and folders of frames."""
    by_name: FileIndex = defaultdict(list)
    for path, known_as in _walk(folder, stills, avoid.resolve()):
        by_name[canonical_name(known_as.name)].append((path, known_as.parent))
    return by_name


def find_candidates(names: Collection[str], by_name: FileIndex) -> dict[str, list[Path]]:
    """For each name, the files that are called so and lie in the folders that agree best with it."""
    wanted = {name: PurePosixPath(canonical_name(name)) for name in names}
    named_folders = {name.parent.name for name in wanted.values()} - {""}
    present = {parent.name for options in by_name.values() for _, parent in options} - {""}
    return {name: _best(parts, by_name[parts.name], named_folders, present) for name, parts in wanted.items()}


def _walk(folder: Path, stills: bool, avoid: Path) -> Iterator[tuple[Path, Path]]:
    """Each image, or each video and folder of frames, and the path that names it."""
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and Path(parent, name).resolve() != avoid)
        here, paths = Path(parent), [Path(parent, file) for file in sorted(files)]
        if stills:
            yield from ((path, path) for path in paths if is_image(path))
            continue
        yield from ((path, path) for path in paths if path.suffix.lower() in VIDEO_EXTENSIONS)
        if any(map(is_image, paths)):
            yield here, here.absolute().parent if here.name == FRAMES_FOLDER else here.absolute()


def _best(
    name: PurePosixPath, options: list[tuple[Path, Path]], named_folders: set[str], present: set[str]
) -> list[Path]:
    """A video file beats the frames that were dumped from it, and a common format beats a recorder's own."""
    merit = {}
    for path, parent in options:
        pairs = zip(reversed(name.parent.parts), reversed(parent.parts), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        # sit/01.mp4 never stands in for run/01, if the labels know of sit/ or the disk has run/.
        if shared or not (parent.name in named_folders or name.parent.name in present):
            suffix = path.suffix.lower()
            merit[path] = shared, suffix in VIDEO_EXTENSIONS, suffix in COMMON_VIDEO_EXTENSIONS
    return [path for path, points in merit.items() if points == max(merit.values())]

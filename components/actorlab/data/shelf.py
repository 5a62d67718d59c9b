"""The user's folder of videos, as importers see it."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from actorlab.core.errors import Problem
from actorlab.data.video_files import FileIndex, bare_name, find_candidates, index_files
from actorlab.video.media import Media
from actorlab.video.stills import frame_step, numbered_frames
from actorlab.video.survey import EVERY_FRAME, Footage, survey

OR_SKIP = "or leave such videos out with --skip-bad-videos."
# What labelling tools call their files and folders, which says nothing of the video.
EXPORT_NAME = re.compile(
    r"annotations?|export|gt|labels?|train|val|valid|test|default|instances(_\w+)?|obj_\w+_data|job[-_ ]?\d+(\D.*)?",
    re.IGNORECASE,
)
COPY_OR_JOB = re.compile(r"[-_ ]job[-_ ]?\d+$| ?\(\d+\)$", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass
class Shelf:
    """Faults are gathered, not raised, so that they are reported along with those of the labels."""

    folder: Path
    dataset_folder: Path  # its own copies are not candidates, if it lies inside `folder`
    fps: float | None = None
    skip_bad: bool = False
    footage: dict[str, Footage] = field(default_factory=dict)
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
        spellings = [bare_name(one) for name in telling for one in (name, COPY_OR_JOB.sub("", name))]
        found = self.candidates(spellings)
        if video := next((name for name in spellings if found[name]), None):
            return video
        own = [name for name in names[:-1] if name in telling]
        videos = [name for name, paths in self._indexes[False].items() if paths]
        if len(videos) == 1 and not own:
            log.warning("The labels do not name their video, so they are read as those of %s.", videos[0])
            return videos[0]
        return bare_name([*own, *telling, *names][0])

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
        sound, unreadable = survey(media, last_labels)
        self.footage |= sound
        for name, error in unreadable.items():
            self._miss(name, error.reason, error.as_problem(f"replace the file with a whole copy, {OR_SKIP}"))

    def _miss(self, name: str, reason: str, problem: Problem) -> None:
        if self.skip_bad:
            self.left_out[name] = reason
        else:
            self.problems.append(problem)

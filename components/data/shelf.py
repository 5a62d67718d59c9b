"""The user's folder of videos, as importers see it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from actorlab.components.data.video_files import find_candidates
from actorlab.components.errors import Problem
from actorlab.components.video.media import Media
from actorlab.components.video.survey import EVERY_FRAME, Footage, survey

OR_SKIP = "or leave such videos out with --skip-bad-videos."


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

    def candidates(self, names: Collection[str], stills: bool = False) -> dict[str, list[Path]]:
        return find_candidates(names, self.folder, stills, self.dataset_folder)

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
                count = len(footage.timeline.starts)
                if count + 1 < labelled or (whole and count > 1.1 * labelled + 2):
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

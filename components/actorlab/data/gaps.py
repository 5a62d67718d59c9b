"""Finds the labelled keyframes that fall in a gap: a part of a video that is damaged, cut off or not recorded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from actorlab.core.errors import Problem
from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX_TABLES, keyframe_indices
from actorlab.video.timeline import Gap, GapCause, Timeline

FIX = "replace the file with an undamaged copy, if there is one. Until then, `prepare` and `predict` skip this part."


@dataclass(frozen=True)
class DatasetGaps:
    """The gaps in a dataset's videos, and the keyframes that fall in them."""

    dataset: Dataset
    keyframes: dict[tuple[str, Gap], int]  # for each gap of each video, how many keyframes it holds
    rows: list[int]  # the positions of those keyframes in their table

    @classmethod
    def from_dataset(cls, dataset: Dataset, timelines: Mapping[str, Timeline | None]) -> DatasetGaps:
        """Find the gaps, given each video's timeline, which is None if the video was not decoded."""
        gapped = {video: timeline for video, timeline in timelines.items() if timeline and timeline.gaps}
        keyframes = dataset.keyframes.reset_index(drop=True)
        found = {
            row: (video, gap)
            for row, video, seconds in keyframes.loc[keyframes.video.isin(gapped), ["video", "seconds"]].itertuples()
            if (gap := gapped[video].gap_at(seconds))
        }
        counts = Counter(found.values())
        every_gap = [(video, gap) for video, timeline in gapped.items() for gap in timeline.gaps]
        return cls(dataset, {key: counts[key] for key in every_gap}, list(found))

    def reasons(self) -> dict[str, str]:
        """Describe each gap, in the form of a manifest's `left_out`."""
        return {f"{video} {gap.span}": _reason(gap, count) for (video, gap), count in self.keyframes.items()}

    def dataset_without_gaps(self) -> Dataset:
        """Return the dataset without the keyframes in gaps, and without any video that has no others."""
        if not self.rows:
            return self.dataset
        lost = self.dataset.keyframes.iloc[self.rows]
        tables = {name: getattr(self.dataset, name) for name in ("keyframes", "partial", *BOX_TABLES)}
        kept = replace(self.dataset, **{name: rows[keyframe_indices(lost, rows) < 0] for name, rows in tables.items()})
        emptied = sorted(set(lost.video) - set(kept.keyframes.video))
        return kept.without_videos(dict.fromkeys(emptied, "it has no usable frame at any of its keyframes"))

    def problems(self, any_damage: bool) -> Iterator[Problem]:
        """Report the gaps that hold keyframes and, with `any_damage`, all others except pauses in the recording."""
        paths = dict(zip(self.dataset.videos.video, self.dataset.videos.path, strict=True))
        for (video, gap), count in self.keyframes.items():
            if count or (any_damage and gap.cause != GapCause.NOT_RECORDED):
                found = f"{gap.span}, {_reason(gap, count)}"
                yield Problem(paths[video], None, found, "A part of a video has no usable frames", FIX)


def _reason(gap: Gap, keyframes: int) -> str:
    return gap.cause.value + (f" ({keyframes:,} labelled keyframe{'s' * (keyframes > 1)})" if keyframes else "")

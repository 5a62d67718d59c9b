"""Labelled keyframes that fall where their video has no sound picture."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from actorlab.core.errors import Problem
from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX_TABLES, keyframe_indices
from actorlab.video.timeline import Gap, GapCause, Timeline

FIX = "replace the file with a whole copy, if there is one. Until then, `prepare` and `predict` use its sound parts."


@dataclass(frozen=True)
class DatasetGaps:
    dataset: Dataset
    keyframes: dict[tuple[str, Gap], int]  # for each gap of each video, how many keyframes it holds
    rows: list[int]  # the positions of those keyframes in their table

    @classmethod
    def from_dataset(cls, dataset: Dataset, timelines: Mapping[str, Timeline | None]) -> DatasetGaps:
        """`timelines` has None for a video that was not decoded."""
        gapped = {video: timeline for video, timeline in timelines.items() if timeline and timeline.gaps}
        keyframes = dataset.keyframes.reset_index(drop=True)
        found = {
            row: (video, gap)
            for row, video, seconds in keyframes.loc[keyframes.video.isin(gapped), ["video", "seconds"]].itertuples()
            if (gap := gapped[video].gap_at(seconds))
        }
        counts = Counter(found.values())
        every_gap = [(video, gap) for video, timeline in gapped.items() for gap in timeline.gaps]
        return cls(dataset, {one: counts[one] for one in every_gap}, list(found))

    def reasons(self) -> dict[str, str]:
        """Why each gap is left out, in the form of a manifest's `left_out`."""
        return {f"{video} {gap.span}": _reason(gap, count) for (video, gap), count in self.keyframes.items()}

    def dataset_without_gaps(self) -> Dataset:
        """The dataset without those keyframes, and without any video that had no others."""
        if not self.rows:
            return self.dataset
        lost = self.dataset.keyframes.iloc[self.rows]
        tables = {name: getattr(self.dataset, name) for name in ("keyframes", "partial", *BOX_TABLES)}
        kept = replace(self.dataset, **{name: rows[keyframe_indices(lost, rows) < 0] for name, rows in tables.items()})
        emptied = sorted(set(lost.video) - set(kept.keyframes.video))
        return kept.without_videos(dict.fromkeys(emptied, "it has no sound picture at any of its keyframes"))

    def problems(self, any_damage: bool) -> Iterator[Problem]:
        """The gaps that hold keyframes and, with `any_damage`, every other that is not a pause in the recording."""
        paths = dict(zip(self.dataset.videos.video, self.dataset.videos.path, strict=True))
        for (video, gap), count in self.keyframes.items():
            if count or (any_damage and gap.cause != GapCause.NOT_RECORDED):
                found = f"{gap.span}, {_reason(gap, count)}"
                yield Problem(paths[video], None, found, "A part of a video has no sound picture", FIX)


def _reason(gap: Gap, keyframes: int) -> str:
    return gap.cause.value + (f" ({keyframes:,} labelled keyframe{'s' * (keyframes > 1)})" if keyframes else "")

"""Merges an import into an existing dataset: its classes, its videos, and its labels by time and by class.

New labels replace old ones only for the classes and the times that they cover. Everything else is kept.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.classes import class_ids, has_one_action_each, rename_classes, renamed_ids, unlabelled_classes
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.geometry import SAME_PERSON_IOU, iou
from actorlab.data.tables import (
    BOX,
    BOX_TABLES,
    KEYFRAME,
    SCHEMAS,
    concat_rows,
    flatten_names,
    from_multi_hot,
    gather_names,
    keyframe_indices,
    multi_hot,
)
from actorlab.video.timeline import Timeline

SAME_BOX_IOU = 0.999

SAME_TIME_TOLERANCE = 0.025  # seconds; labels by time and by frame give one frame slightly different times
MAX_INTERPOLATION = 2.0  # seconds; a track is not interpolated between keyframes further apart
MATCH_CHUNK = 10_000  # limits memory, as each box is paired with everyone on its keyframe

log = logging.getLogger(__name__)


def extend_dataset(old: Dataset, merge: LabelMerge) -> Dataset:
    """Return the whole dataset after an import. Classes join by name, and unlabelled ones are removed."""
    new, kept, imported = merge.new, merge.kept, merge.merged()
    others = old.of_videos(set(old.videos.video) - set(new.videos.video))
    imported = replace(
        imported, videos=_merge_videos(old, imported, kept), origins=concat_rows("origins", old.origins, new.origins)
    )
    dataset = _concat_datasets(replace(others, origins=others.origins[:0]), imported, old.manifest)
    dataset = _update_classes(dataset, new)

    sources = [part for part in (others, kept, new) if part.boxes.actions.notna().any()]
    single_label = sources and not any(part.manifest.multi_label for part in sources)
    left_out = old.manifest.left_out | new.manifest.left_out
    return dataset.at_keyframes(dataset.keyframes).with_manifest(
        sources=tuple(dict.fromkeys(old.manifest.sources + new.manifest.sources)),
        multi_label=not (single_label and has_one_action_each(dataset.boxes)),
        left_out={name: why for name, why in left_out.items() if name not in set(dataset.videos.video)},
    )


@dataclass(frozen=True)
class LabelMerge:
    """The old and new labels of the same videos.

    The new ones cover their own classes, on their keyframes and `spans`.
    """

    old: Dataset
    new: Dataset
    spans: pd.DataFrame  # video, start and end
    covers_all: bool  # true with --replace: the new labels cover every time and class

    @cached_property
    def classes(self) -> list[str]:
        """The old classes, followed by the new ones."""
        return list(dict.fromkeys([*self.old.classes, *self.new.classes]))

    def shared_keyframes(self) -> pd.DataFrame:
        """Return the old keyframes that the new labels add to without replacing them."""
        return self.old.keyframes[self._covered & self._survives]

    @cached_property
    def kept(self) -> Dataset:
        """The old labels of the keyframes that are not replaced."""
        return self.old.at_keyframes(self.old.keyframes[~self._covered | self._survives])

    def merged(self) -> Dataset:
        """Return the new labels with all that remains of the old ones, under the new manifest and videos."""
        old, new, kept, replaced = self.old, self.new, self.kept, self._covered & ~self._survives
        keyframes = concat_rows("keyframes", kept.keyframes, new.keyframes).drop_duplicates(ignore_index=True)

        labelled = np.zeros((len(keyframes), len(self.classes)), bool)
        labelled[keyframe_indices(keyframes, old.keyframes[~replaced])] = self._still_labelled[~replaced]
        labelled[keyframe_indices(keyframes, new.keyframes)] |= new.labelled_matrix(new.keyframes, self.classes)
        video_of, by_video = pd.Index(new.videos.video).get_indexer(keyframes.video), self._new_labelled_by_video.copy()
        np.logical_or.at(by_video, video_of, labelled)
        fewer = (labelled != by_video[video_of]).any(axis=1)
        partial = keyframes[fewer].reset_index(drop=True).assign(labelled=from_multi_hot(labelled[fewer], self.classes))

        self._log_changes(len(kept.keyframes))
        ignored = concat_rows("ignored", new.ignored, kept.ignored, self._interpolated_regions())
        # Another tool's detections stay true when only the labels change.
        proposals = old.proposals[keyframe_indices(new.proposals, old.proposals) < 0]
        return replace(
            new,
            videos=new.videos.assign(labelled=from_multi_hot(by_video, self.classes).set_axis(new.videos.index)),
            keyframes=keyframes,
            boxes=self._merge_people(replaced),
            ignored=ignored.drop_duplicates([*KEYFRAME, *BOX]),
            proposals=concat_rows("proposals", proposals, new.proposals),
            partial=partial,
        )

    @cached_property
    def _covered(self) -> np.ndarray:
        """A mask (old keyframes,) of the times that the new labels cover."""
        times = self.old.keyframes[KEYFRAME].assign(number=range(len(self.old.keyframes))).merge(self.spans, on="video")
        covered = (keyframe_indices(self.new.keyframes, self.old.keyframes) >= 0).to_numpy(copy=True)
        covered[times.number[times.seconds.between(times.start, times.end)]] = True
        return covered | self.covers_all

    @cached_property
    def _old_labelled(self) -> np.ndarray:
        """A mask (old keyframes, classes) of what was labelled."""
        return self.old.labelled_matrix(self.old.keyframes, self.classes)

    @cached_property
    def _new_labelled_by_video(self) -> np.ndarray:
        return multi_hot(self.new.videos.labelled, self.classes)

    @cached_property
    def _overridden(self) -> np.ndarray:
        """A mask (old keyframes, classes) of what the new labels decide."""
        labelled = self.new.labelled_matrix(self.old.keyframes, self.classes) | self.covers_all
        return labelled & self._covered[:, None]

    @cached_property
    def _still_labelled(self) -> np.ndarray:
        """A mask (old keyframes, classes) of the old labels that the new ones leave in force."""
        return self._old_labelled & ~self._overridden

    @cached_property
    def _survives(self) -> np.ndarray:
        """A mask (old keyframes,) of those with other classes than the new labels, or with people that they may lack.

        Labels in which everyone has actions may cover only some of the people, so they do not remove those who have
        none.
        """
        old, new = self.old, self.new
        other_classes = self._still_labelled.any(axis=1)
        with_unlabelled = keyframe_indices(old.boxes[old.boxes.actions.isna()], old.keyframes) >= 0
        of_everyone = old.keyframes.video.isin(new.boxes.video[new.boxes.actions.isna()])
        adds_actions = self._overridden.any(axis=1) & (not self.covers_all)
        return other_classes | (adds_actions & (with_unlabelled & ~of_everyone).to_numpy())

    def _merge_people(self, replaced: np.ndarray) -> pd.DataFrame:
        """Merge the boxes. A person in both gets the new box, and keeps the old actions that are not covered."""
        old, new = self.old.boxes.reset_index(drop=True), self.new.boxes.reset_index(drop=True)
        keyframe = keyframe_indices(self.old.keyframes, old).to_numpy()
        old_actions, actions = multi_hot(old.actions, self.classes), multi_hot(new.actions, self.classes)
        uncovered = old_actions & ~self._overridden[keyframe]
        old_unknown, unknown = old.actions.isna().to_numpy(), new.actions.isna().to_numpy(copy=True)

        in_old, in_new = match_people(old[:0] if self.covers_all else old, new)
        # A person whom the new labels lack is removed if the new labels cover all of that person's actions.
        stays = ~replaced[keyframe] & (uncovered.any(axis=1) | ~old_actions.any(axis=1))
        stays[in_old] = False
        tracks = _merge_tracks(old, new, in_old, in_new, stays)

        combined = ~replaced[keyframe[in_old]]
        in_old, in_new = in_old[combined], in_new[combined]
        actions[in_new] |= np.where(unknown[in_new, None], old_actions[in_old], uncovered[in_old])
        unknown[in_new] &= old_unknown[in_old]
        old = old.assign(actions=from_multi_hot(uncovered, self.classes, old_unknown))
        new = new.assign(actions=from_multi_hot(actions, self.classes, unknown), track=tracks)
        return concat_rows("boxes", old[stays], new)

    def _interpolated_regions(self) -> pd.DataFrame:
        """Return ignore regions where old tracks pass through keyframes that only new labels of other classes have."""
        shared = self.kept.at_keyframes(self.shared_keyframes())
        tracked = shared.boxes.dropna(subset="track").sort_values(["video", "track", "seconds"], ignore_index=True)
        following = tracked.groupby(["video", "track"])[["seconds", *BOX]].shift(-1)
        added = self.new.keyframes[keyframe_indices(self.old.keyframes, self.new.keyframes) < 0]
        previous = pd.merge_asof(
            added.rename(columns={"seconds": "time"}).astype({"video": tracked.video.dtype}).sort_values("time"),
            shared.keyframes.astype({"video": tracked.video.dtype}).sort_values("seconds"),
            left_on="time",
            right_on="seconds",
            by="video",
        )
        steps = previous.merge(tracked.join(following.add_suffix("_next")), on=KEYFRAME)
        steps = steps[(steps.time < steps.seconds_next) & (steps.seconds_next - steps.seconds <= MAX_INTERPOLATION)]
        fraction = (steps.time - steps.seconds) / (steps.seconds_next - steps.seconds)
        corners = {corner: steps[corner] + fraction * (steps[f"{corner}_next"] - steps[corner]) for corner in BOX}
        regions = steps.assign(seconds=steps.time, **corners).reset_index(drop=True)
        return regions.drop(index=match_people(regions, self.new.boxes)[0])

    def _log_changes(self, kept: int) -> None:
        overridden = self._old_labelled & self._overridden
        replaced = self.old.keyframes[overridden.any(axis=1) | (self._covered & ~self._survives)]
        if len(replaced):
            names = _join_names(overridden.any(axis=0), self.classes) or "people"
            log.warning("Replaced the labels of %s on %s.", names, _describe_keyframes(replaced))
        if kept:
            names = _join_names(self._still_labelled.any(axis=0), self.classes) or "people"
            log.info(
                "Kept the earlier labels of %s on %d keyframes of these videos, where the new ones do not cover them. "
                "Import with --replace to discard them.",
                *(names, kept),
            )


def align_keyframes(new: Dataset, old: Dataset, timelines: Mapping[str, Timeline | None]) -> Dataset:
    """Move each new keyframe that shows the same frame as an old keyframe to the old one's time."""
    times = new.keyframes[KEYFRAME].assign(own=new.keyframes.seconds).sort_values("seconds")
    nearest = pd.merge_asof(
        old.keyframes[KEYFRAME].sort_values("seconds"),
        times.astype({"video": old.keyframes.video.dtype}),
        on="seconds",
        by="video",
        direction="nearest",
        tolerance=SAME_TIME_TOLERANCE,
    ).dropna()
    nearest["distance"] = abs(nearest.seconds - nearest.own)
    nearest = nearest.sort_values("distance").drop_duplicates(["video", "own"])
    nearest = nearest.join(new.videos.set_index("video")[["start", "end"]].astype(float), on="video")
    half_frames = {
        video: timeline.duration / len(timeline.starts) / 2 for video, timeline in timelines.items() if timeline
    }
    other_frame = nearest.distance > nearest.video.map(half_frames).astype(float)
    out_of_range = (nearest.seconds < nearest.start) | (nearest.seconds > nearest.end)
    moved = nearest[(nearest.distance > 0) & ~other_frame & ~out_of_range]
    sources, targets = moved.assign(seconds=moved.own), np.append(moved.seconds, np.nan)

    def retimed(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(seconds=rows.seconds.mask((n := keyframe_indices(sources, rows)) >= 0, targets[n]))

    return replace(new, **{name: retimed(getattr(new, name)) for name in ("keyframes", *BOX_TABLES)})


def add_origins(new: Dataset, old: Dataset | None) -> Dataset:
    """Record, for each video that `old` lacks, the number of this import and the classes that occur in the video."""
    known, number = (old.videos.video, max(old.origins.import_number, default=0) + 1) if old else ([], 1)
    videos = new.videos.video.reset_index(drop=True)
    positions, actions = flatten_names(new.boxes.actions)
    rows, numbers = pd.Index(videos).get_indexer(new.boxes.video)[positions], actions.set_categories(new.classes).codes
    classes = gather_names(rows, numbers, new.classes, np.zeros(len(videos), bool))
    origins = pd.DataFrame({"video": videos, "import_number": number, "classes": classes})
    return replace(new, origins=origins[~videos.isin(known)])


def check_named_classes(old: Dataset, new: Dataset) -> None:
    """Raise if the import has only ids for classes that the dataset has names for."""
    known = old.manifest.classes
    ids = new.manifest.classes.items()
    if bare := [name for name, number in ids if name == str(number) and name not in known and number in known.values()]:
        raise UserError(f"The classes {bare} are bare ids, but the dataset names them. Import with --labels.")


def find_corrected_names(old: Dataset, new: Dataset) -> dict[str, str]:
    """Return the classes' new names if `new` is the same labels under a corrected label map, or else {}.

    An unrelated map's ids clash with the dataset's too, so every id must be on exactly the same boxes as before.
    """
    name_of = {number: name for name, number in new.manifest.classes.items() if number is not None}
    labelled = set(flatten_names(old.videos.labelled)[1].categories)
    pairs = {name: name_of[n] for name, n in old.manifest.classes.items() if n in name_of and name in labelled}
    changed = {name: other for name, other in pairs.items() if name not in new.classes and other not in labelled}
    if not changed or len(name_of) < 2:
        return {}
    old_boxes, new_boxes = old.boxes, new.boxes[new.boxes.video.isin(old.videos.video)]
    before, after = multi_hot(old_boxes.actions, list(pairs)), multi_hot(new_boxes.actions, list(pairs.values()))
    i, j = match_people(old_boxes, new_boxes, SAME_BOX_IOU)
    return changed if 0 < (before[i] & after[j]).sum() == before.sum() == after.sum() else {}


def rename_in_videos(old: Dataset, videos: pd.Series, names: Mapping[str, str]) -> Dataset:
    """Rename classes in these videos. A class that no other video is labelled for passes its id to the new name."""
    others = old.of_videos(set(old.videos.video) - set(videos))
    retired = {name: other for name, other in names.items() if name in unlabelled_classes(others)}
    dataset, part = rename_classes(old, retired), rename_classes(old.of_videos(videos), names)
    for name, other in names.items():
        log.warning("Renamed %s to %s%s.", name, other, "" if name in retired else " in the videos of this import")
    classes = dataset.manifest.classes | {name: None for name in part.classes if name not in dataset.classes}
    renamed = _concat_datasets(dataset.of_videos(others.videos.video), part, dataset.manifest)
    return renamed.with_manifest(classes=classes)


def match_people(
    old: pd.DataFrame, new: pd.DataFrame, min_iou: float = SAME_PERSON_IOU
) -> tuple[np.ndarray, np.ndarray]:
    """Match boxes on the same keyframe greedily by IoU. Return the positions of the pairs in `old` and in `new`."""
    olds = pd.DataFrame({"keyframe": keyframe_indices(new, old).to_numpy(), "i": range(len(old))})
    news = pd.DataFrame({"keyframe": keyframe_indices(new, new).to_numpy(), "j": range(len(new))})
    old_corners, new_corners, close = old[BOX].to_numpy(float), new[BOX].to_numpy(float), []
    for start in range(0, max(1, len(old)), MATCH_CHUNK):
        pairs = olds[start : start + MATCH_CHUNK].merge(news, on="keyframe")
        pairs["overlap"] = iou(old_corners[pairs.i], new_corners[pairs.j])
        close.append(pairs[pairs.overlap >= min_iou])
    return _greedy_pairs(pd.concat(close).sort_values("overlap", ascending=False, kind="stable"))


def _greedy_pairs(pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Choose one-to-one pairs from the columns `i` and `j`, which are sorted best first."""
    chosen = [pairs[:0]]
    while len(pairs):
        chosen.append(best := pairs[~pairs.i.duplicated() & ~pairs.j.duplicated()])
        pairs = pairs[~pairs.i.isin(best.i) & ~pairs.j.isin(best.j)]
    i, j = pd.concat(chosen)[["i", "j"]].to_numpy(np.int64).T
    return i, j


def _merge_tracks(old: pd.DataFrame, new: pd.DataFrame, i: np.ndarray, j: np.ndarray, stays: np.ndarray) -> np.ndarray:
    """Return the new boxes' track ids. In videos where old boxes stay, a track takes the id of its best old match.

    Old box `i[n]` and new box `j[n]` are one person.
    """
    old_keys, new_keys = (pd.MultiIndex.from_frame(rows[["video", "track"]]) for rows in (old, new))
    (old_codes, old_tracks), (new_codes, new_tracks) = old_keys.factorize(), new_keys.factorize()
    tracked = old.track.notna().to_numpy()[i] & new.track.notna().to_numpy()[j]
    votes = pd.DataFrame({"i": old_codes[i], "j": new_codes[j]})[tracked].value_counts()
    old_matches, new_matches = _greedy_pairs(votes.reset_index())
    inherited = np.full(len(new_tracks), np.nan)
    inherited[new_matches] = old_tracks.get_level_values(1).to_numpy(float)[old_matches]

    # The others are numbered on from the old ones, as two files may give one id to two people.
    unmatched = new.assign(track=new.track.astype(float).mask(~np.isnan(inherited[new_codes])))
    last = new.video.map(old.groupby("video").track.max()).to_numpy(float)
    fresh = np.fmax(last, -1) + unmatched.groupby("video").track.rank(method="dense").to_numpy()
    renumbered = np.where(np.isnan(inherited[new_codes]), fresh, inherited[new_codes])
    tracks = np.where(new.video.isin(old.video[stays]), renumbered, new.track.to_numpy(float))
    tracks[j] = np.where(np.isnan(tracks[j]), old.track.to_numpy(float)[i], tracks[j])
    return tracks


def _update_classes(dataset: Dataset, new: Dataset) -> Dataset:
    """Add the new classes, with their own ids if that changes no other id, and remove the unlabelled classes."""
    if added := [name for name in new.classes if name not in dataset.classes]:
        log.info("Added these classes, which count as unlabelled outside this import: %s.", ", ".join(added))
    classes = dataset.manifest.classes | dict.fromkeys(added)
    if unlabelled := unlabelled_classes(dataset):
        log.warning("Removed the classes that no video is labelled for any more: %s.", ", ".join(unlabelled))
    classes = renamed_ids(classes, dict.fromkeys(unlabelled))
    ids = {name: number for name, number in class_ids(classes).items() if name not in added}
    for name in added:
        offered = classes | {name: new.manifest.classes[name]}
        if offered[name] not in classes.values() and ids.items() <= class_ids(offered).items():
            classes = offered
    return dataset.with_manifest(classes=classes)


def _concat_datasets(first: Dataset, second: Dataset, manifest: Manifest) -> Dataset:
    tables = {name: concat_rows(name, getattr(first, name), getattr(second, name)) for name in SCHEMAS}
    return Dataset(manifest, **tables | {"videos": tables["videos"].sort_values("video", ignore_index=True)})


def _merge_videos(old: Dataset, new: Dataset, kept: Dataset) -> pd.DataFrame:
    """Return the import's `videos` table.

    A known video keeps its split and group, and a range that holds all its labels.
    """
    videos = new.videos.set_index("video").astype({"split": object, "group": object, "start": float, "end": float})
    before = old.videos.set_index("video").reindex(videos.index)
    is_old = videos.index.isin(old.videos.video)
    if any((is_old & before[column].isna() & videos[column].notna()).any() for column in ("split", "group")):
        log.warning("Some videos get their first split or group, which may move them in or out of validation.")
    videos.update(before[["split", "group"]].astype(object))

    merged = videos.index.isin(kept.keyframes.video)
    if len(changed := videos.index[merged & (videos.fps.fillna(0) != before.fps.fillna(0))]):
        raise UserError(
            f"The frames of {changed[0]} were imported at {before.fps[changed[0]]:g} a second, so its earlier labels "
            "would no longer fit. Import with that --fps, or discard those labels with --replace."
        )
    times = new.keyframes.groupby("video").seconds.agg(["min", "max"]).reindex(videos.index)
    fits = ~((times["min"] < before.start) | (times["max"] > before.end))
    for limit, wider in (("start", np.minimum), ("end", np.maximum)):
        if videos[limit].isna().all():  # a correction need not repeat the range, if its labels still fit
            videos[limit] = before[limit].where(fits)
        videos[limit] = videos[limit].mask(merged, wider(videos[limit], before[limit]))
    return videos.reset_index()


def _describe_keyframes(keyframes: pd.DataFrame, shown: int = 5) -> str:
    """Describe keyframes, as in "4 keyframes: hall (1 to 3 s), yard (2 s)"."""
    ranges = keyframes.groupby("video").seconds.agg(["min", "max"])
    places = [
        f"{video} ({first:g} s)" if first == last else f"{video} ({first:g} to {last:g} s)"
        for video, first, last in ranges[:shown].itertuples()
    ]
    more = f" and {len(ranges) - shown} more videos" if len(ranges) > shown else ""
    return f"{len(keyframes):,} keyframes: {', '.join(places)}{more}"


def _join_names(chosen: np.ndarray, classes: Sequence[str]) -> str:
    return ", ".join(name for name, is_chosen in zip(classes, chosen, strict=True) if is_chosen)

"""Adding an import to a dataset: its classes, its videos and its manifest. `merging` does the labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.classes import class_ids, has_one_action_each, rename_classes, renamed_ids, unlabelled_classes
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.geometry import iou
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

SAME_BOX = 0.999  # the least IoU

log = logging.getLogger(__name__)


def with_origins(new: Dataset, old: Dataset | None) -> Dataset:
    """Record, for each video that the dataset lacks, the number of this import and the classes that occur in it."""
    known, number = (old.videos.video, max(old.origins.import_number, default=0) + 1) if old else ([], 1)
    videos = new.videos.video.reset_index(drop=True)
    positions, actions = flatten_names(new.boxes.actions)
    rows, numbers = pd.Index(videos).get_indexer(new.boxes.video)[positions], actions.set_categories(new.classes).codes
    classes = gather_names(rows, numbers, new.classes, np.zeros(len(videos), bool))
    origins = pd.DataFrame({"video": videos, "import_number": number, "classes": classes})
    return replace(new, origins=origins[~videos.isin(known)])


def refuse_bare_ids(old: Dataset, new: Dataset) -> None:
    known = old.manifest.classes
    ids = new.manifest.classes.items()
    if bare := [name for name, number in ids if name == str(number) and name not in known and number in known.values()]:
        raise UserError(f"The classes {bare} are bare ids, which the dataset has names for. Import with --labels.")


def corrected_names(old: Dataset, new: Dataset) -> dict[str, str]:
    """The new names of classes, if `new` is the same labels under a corrected label map; otherwise none.

    Another map's ids clash with the dataset's too, so every id must be on exactly the same boxes as before.
    """
    name_of = {number: name for name, number in new.manifest.classes.items() if number is not None}
    labelled = set(flatten_names(old.videos.labelled)[1].categories)
    pairs = {name: name_of[n] for name, n in old.manifest.classes.items() if n in name_of and name in labelled}
    changed = {name: other for name, other in pairs.items() if name not in new.classes and other not in labelled}
    if not changed or len(name_of) < 2:
        return {}
    old_boxes, new_boxes = old.boxes, new.boxes[new.boxes.video.isin(old.videos.video)]
    before, after = multi_hot(old_boxes.actions, list(pairs)), multi_hot(new_boxes.actions, list(pairs.values()))
    i, j = match_people(old_boxes, new_boxes, SAME_BOX)
    return changed if 0 < (before[i] & after[j]).sum() == before.sum() == after.sum() else {}


def renamed_in(old: Dataset, videos: pd.Series, names: Mapping[str, str]) -> Dataset:
    """Rename classes in these videos. One that no other video is labelled for passes its id on to the new name."""
    others = old.of_videos(set(old.videos.video) - set(videos))
    ended = {name: other for name, other in names.items() if name in unlabelled_classes(others)}
    whole, part = rename_classes(old, ended), rename_classes(old.of_videos(videos), names)
    for name, other in names.items():
        log.warning("Renamed %s to %s%s.", name, other, "" if name in ended else " in the videos of this import")
    classes = whole.manifest.classes | {name: None for name in part.classes if name not in whole.classes}
    return joined(whole.of_videos(others.videos.video), part, whole.manifest).with_manifest(classes=classes)


def grown(old: Dataset, merge: Merge) -> Dataset:
    """The whole dataset after an import. Classes join by name, and those that no video is labelled for go."""
    new, kept, again = merge.new, merge.kept, merge.merged()
    others = old.of_videos(set(old.videos.video) - set(new.videos.video))
    again = replace(again, videos=_videos(old, again, kept), origins=concat_rows("origins", old.origins, new.origins))
    whole = joined(replace(others, origins=others.origins[:0]), again, old.manifest)
    whole = _with_classes_of(whole, new)

    sources = [part for part in (others, kept, new) if part.boxes.actions.notna().any()]
    single_label = sources and not any(part.manifest.multi_label for part in sources)
    left_out = old.manifest.left_out | new.manifest.left_out
    return whole.at_keyframes(whole.keyframes).with_manifest(
        sources=tuple(dict.fromkeys(old.manifest.sources + new.manifest.sources)),
        multi_label=not (single_label and has_one_action_each(whole.boxes)),
        left_out={name: why for name, why in left_out.items() if name not in set(whole.videos.video)},
    )


def _with_classes_of(whole: Dataset, new: Dataset) -> Dataset:
    """Add the new classes, with their own ids if that changes no other's, and remove those that nothing has."""
    if added := [name for name in new.classes if name not in whole.classes]:
        log.info("New classes, which are masked wherever this import does not cover: %s.", ", ".join(added))
    classes = whole.manifest.classes | dict.fromkeys(added)
    if unlabelled := unlabelled_classes(whole):
        log.warning("Removed the classes that no video is labelled for any more: %s.", ", ".join(unlabelled))
    classes = renamed_ids(classes, dict.fromkeys(unlabelled))
    ids = {name: number for name, number in class_ids(classes).items() if name not in added}
    for name in added:
        offered = classes | {name: new.manifest.classes[name]}
        if offered[name] not in classes.values() and ids.items() <= class_ids(offered).items():
            classes = offered
    return whole.with_manifest(classes=classes)


def joined(first: Dataset, second: Dataset, manifest: Manifest) -> Dataset:
    tables = {name: concat_rows(name, getattr(first, name), getattr(second, name)) for name in SCHEMAS}
    return Dataset(manifest, **tables | {"videos": tables["videos"].sort_values("video", ignore_index=True)})


def _videos(old: Dataset, new: Dataset, kept: Dataset) -> pd.DataFrame:
    """A video in both keeps its split and group, and a range that holds all of its labels."""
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
            "would no longer fit. Give that --fps, or discard those labels with --replace."
        )
    times = new.keyframes.groupby("video").seconds.agg(["min", "max"]).reindex(videos.index)
    fits = ~((times["min"] < before.start) | (times["max"] > before.end))
    for limit, wider in (("start", np.minimum), ("end", np.maximum)):
        if videos[limit].isna().all():  # a correction need not repeat the range, if its labels still fit
            videos[limit] = before[limit].where(fits)
        videos[limit] = videos[limit].mask(merged, wider(videos[limit], before[limit]))
    return videos.reset_index()


# JOINED: Merging new labels of a video with its old ones, by time and by class.

SAME_PERSON = 0.5  # the least IoU
SAME_MOMENT = 0.025  # seconds: labels in seconds and labels by frame name one picture by slightly different times
LONGEST_STEP = 2.0  # seconds between two keyframes of a track, for its place between them to be estimated
BOXES_AT_ONCE = 10_000  # as each is paired with everyone on its keyframe


def aligned(new: Dataset, old: Dataset, timelines: Mapping[str, Timeline | None]) -> Dataset:
    """Move each new keyframe that names the same picture as an old one to the old one's time."""
    times = new.keyframes[KEYFRAME].assign(own=new.keyframes.seconds).sort_values("seconds")
    nearest = pd.merge_asof(
        old.keyframes[KEYFRAME].sort_values("seconds"),
        times.astype({"video": old.keyframes.video.dtype}),
        on="seconds",
        by="video",
        direction="nearest",
        tolerance=SAME_MOMENT,
    ).dropna()
    nearest["distance"] = abs(nearest.seconds - nearest.own)
    nearest = nearest.sort_values("distance").drop_duplicates(["video", "own"])
    nearest = nearest.join(new.videos.set_index("video")[["start", "end"]].astype(float), on="video")
    half_frames = {video: one.duration / len(one.starts) / 2 for video, one in timelines.items() if one}
    other_frame = nearest.distance > nearest.video.map(half_frames).astype(float)
    out_of_range = (nearest.seconds < nearest.start) | (nearest.seconds > nearest.end)
    moved = nearest[(nearest.distance > 0) & ~other_frame & ~out_of_range]
    sources, targets = moved.assign(seconds=moved.own), np.append(moved.seconds, np.nan)

    def retimed(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(seconds=rows.seconds.mask((n := keyframe_indices(sources, rows)) >= 0, targets[n]))

    return replace(new, **{name: retimed(getattr(new, name)) for name in ("keyframes", *BOX_TABLES)})


def match_people(old: pd.DataFrame, new: pd.DataFrame, least_iou: float = SAME_PERSON) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the boxes that are one person, in `old` and in `new`. The greatest overlaps pair up first."""
    olds = pd.DataFrame({"keyframe": keyframe_indices(new, old).to_numpy(), "i": range(len(old))})
    news = pd.DataFrame({"keyframe": keyframe_indices(new, new).to_numpy(), "j": range(len(new))})
    old_corners, new_corners, close = old[BOX].to_numpy(float), new[BOX].to_numpy(float), []
    for start in range(0, max(1, len(old)), BOXES_AT_ONCE):
        pairs = olds[start : start + BOXES_AT_ONCE].merge(news, on="keyframe")
        pairs["overlap"] = iou(old_corners[pairs.i], new_corners[pairs.j])
        close.append(pairs[pairs.overlap >= least_iou])
    return _one_to_one(pd.concat(close).sort_values("overlap", ascending=False, kind="stable"))


def _one_to_one(pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Greedily, from columns `i` and `j` that are sorted best first."""
    chosen = [pairs[:0]]
    while len(pairs):
        chosen.append(best := pairs[~pairs.i.duplicated() & ~pairs.j.duplicated()])
        pairs = pairs[~pairs.i.isin(best.i) & ~pairs.j.isin(best.j)]
    i, j = pd.concat(chosen)[["i", "j"]].to_numpy(np.int64).T
    return i, j


@dataclass(frozen=True)
class Merge:
    """Old and new labels of the same videos. The new ones cover their own classes, on their keyframes and `spans`."""

    old: Dataset
    new: Dataset
    spans: pd.DataFrame
    covers_all: bool  # every time and class, so that nothing old is left

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys([*self.old.classes, *self.new.classes]))

    def shared_keyframes(self) -> pd.DataFrame:
        """The old keyframes that the new labels add to, where they do not replace them."""
        return self.old.keyframes[self._covered & self._outlives]

    @cached_property
    def kept(self) -> Dataset:
        """The old labels of the keyframes that are not replaced."""
        return self.old.at_keyframes(self.old.keyframes[~self._covered | self._outlives])

    def merged(self) -> Dataset:
        """The new labels with all that is left of the old ones. Its manifest and videos are those of the new."""
        old, new, kept, replaced = self.old, self.new, self.kept, self._covered & ~self._outlives
        keyframes = concat_rows("keyframes", kept.keyframes, new.keyframes).drop_duplicates(ignore_index=True)

        labelled = np.zeros((len(keyframes), len(self.classes)), bool)
        labelled[keyframe_indices(keyframes, old.keyframes[~replaced])] = (self._before & ~self._overruled)[~replaced]
        labelled[keyframe_indices(keyframes, new.keyframes)] |= new.labelled_matrix(new.keyframes, self.classes)
        video_of, by_video = pd.Index(new.videos.video).get_indexer(keyframes.video), self._new_by_video.copy()
        np.logical_or.at(by_video, video_of, labelled)
        fewer = (labelled != by_video[video_of]).any(axis=1)
        partial = keyframes[fewer].reset_index(drop=True).assign(labelled=from_multi_hot(labelled[fewer], self.classes))

        self._report(len(kept.keyframes))
        ignored = concat_rows("ignored", new.ignored, kept.ignored, self._people_between())
        # Another tool's detections stay true when only the labels change.
        proposals = old.proposals[keyframe_indices(new.proposals, old.proposals) < 0]
        return replace(
            new,
            videos=new.videos.assign(labelled=from_multi_hot(by_video, self.classes).set_axis(new.videos.index)),
            keyframes=keyframes,
            boxes=self._people(replaced),
            ignored=ignored.drop_duplicates([*KEYFRAME, *BOX]),
            proposals=concat_rows("proposals", proposals, new.proposals),
            partial=partial,
        )

    @cached_property
    def _covered(self) -> np.ndarray:
        """For each old keyframe, whether the new labels speak of its moment."""
        times = self.old.keyframes[KEYFRAME].assign(number=range(len(self.old.keyframes))).merge(self.spans, on="video")
        covered = (keyframe_indices(self.new.keyframes, self.old.keyframes) >= 0).to_numpy(copy=True)
        covered[times.number[times.seconds.between(times.start, times.end)]] = True
        return covered | self.covers_all

    @cached_property
    def _before(self) -> np.ndarray:
        """(old keyframes, classes): what was labelled."""
        return self.old.labelled_matrix(self.old.keyframes, self.classes)

    @cached_property
    def _new_by_video(self) -> np.ndarray:
        return multi_hot(self.new.videos.labelled, self.classes)

    @cached_property
    def _overruled(self) -> np.ndarray:
        """(old keyframes, classes): what the new labels decide."""
        labelled = self.new.labelled_matrix(self.old.keyframes, self.classes) | self.covers_all
        return labelled & self._covered[:, None]

    @cached_property
    def _outlives(self) -> np.ndarray:
        """For each old keyframe, whether it has other classes than the new labels, or people that they may lack.

        Labels that give everyone actions may be of only some people, so those without actions are not theirs to remove.
        """
        old, new = self.old, self.new
        other_classes = (self._before & ~self._overruled).any(axis=1)
        with_unlabelled = keyframe_indices(old.boxes[old.boxes.actions.isna()], old.keyframes) >= 0
        of_everyone = old.keyframes.video.isin(new.boxes.video[new.boxes.actions.isna()])
        adds_actions = self._overruled.any(axis=1) & (not self.covers_all)
        return other_classes | (adds_actions & (with_unlabelled & ~of_everyone).to_numpy())

    def _people(self, replaced: np.ndarray) -> pd.DataFrame:
        """A person in both has the new box, and the old actions of the classes that the new labels do not cover."""
        old, new = self.old.boxes.reset_index(drop=True), self.new.boxes.reset_index(drop=True)
        keyframe = keyframe_indices(self.old.keyframes, old).to_numpy()
        old_actions, actions = multi_hot(old.actions, self.classes), multi_hot(new.actions, self.classes)
        uncovered = old_actions & ~self._overruled[keyframe]
        old_unknown, unknown = old.actions.isna().to_numpy(), new.actions.isna().to_numpy(copy=True)

        in_old, in_new = match_people(old[:0] if self.covers_all else old, new)
        # Someone whom the new labels lack goes if all of their actions were of the classes that those cover.
        stays = ~replaced[keyframe] & (uncovered.any(axis=1) | ~old_actions.any(axis=1))
        stays[in_old] = False
        tracks = _tracks(old, new, in_old, in_new, stays)

        joined = ~replaced[keyframe[in_old]]
        in_old, in_new = in_old[joined], in_new[joined]
        actions[in_new] |= np.where(unknown[in_new, None], old_actions[in_old], uncovered[in_old])
        unknown[in_new] &= old_unknown[in_old]
        old = old.assign(actions=from_multi_hot(uncovered, self.classes, old_unknown))
        new = new.assign(actions=from_multi_hot(actions, self.classes, unknown), track=tracks)
        return concat_rows("boxes", old[stays], new)

    def _people_between(self) -> pd.DataFrame:
        """Ignore regions where old tracks pass through keyframes that only the new labels, of other classes, have."""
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
        steps = steps[(steps.time < steps.seconds_next) & (steps.seconds_next - steps.seconds <= LONGEST_STEP)]
        share = (steps.time - steps.seconds) / (steps.seconds_next - steps.seconds)
        corners = {corner: steps[corner] + share * (steps[f"{corner}_next"] - steps[corner]) for corner in BOX}
        regions = steps.assign(seconds=steps.time, **corners).reset_index(drop=True)
        return regions.drop(index=match_people(regions, self.new.boxes)[0])

    def _report(self, kept: int) -> None:
        overruled = self._before & self._overruled
        replaced = self.old.keyframes[overruled.any(axis=1) | (self._covered & ~self._outlives)]
        if len(replaced):
            names = _names(overruled.any(axis=0), self.classes) or "people"
            log.warning("Replaced the labels of %s on %s.", names, describe(replaced))
        if kept:
            names = _names((self._before & ~self._overruled).any(axis=0), self.classes) or "people"
            log.info(
                "Kept the earlier labels of %s on %d keyframes of these videos, where the new ones do not cover them. "
                "Import with --replace to discard them.",
                *(names, kept),
            )


def describe(keyframes: pd.DataFrame, shown: int = 5) -> str:
    """Such as "4 keyframes: hall (1 to 3 s), yard (2 s)"."""
    ranges = keyframes.groupby("video").seconds.agg(["min", "max"])
    places = [
        f"{video} ({first:g} s)" if first == last else f"{video} ({first:g} to {last:g} s)"
        for video, first, last in ranges[:shown].itertuples()
    ]
    more = f" and {len(ranges) - shown} more videos" if len(ranges) > shown else ""
    return f"{len(keyframes):,} keyframes: {', '.join(places)}{more}"


def _names(chosen: np.ndarray, classes: Sequence[str]) -> str:
    return ", ".join(name for name, is_chosen in zip(classes, chosen, strict=True) if is_chosen)


def _tracks(old: pd.DataFrame, new: pd.DataFrame, i: np.ndarray, j: np.ndarray, stays: np.ndarray) -> np.ndarray:
    """The new boxes' track ids, in videos where old boxes stay: each takes that of the old track it matches most.

    Old box `i[n]` and new box `j[n]` are one person.
    """
    old_keys, new_keys = (pd.MultiIndex.from_frame(rows[["video", "track"]]) for rows in (old, new))
    (old_codes, old_tracks), (new_codes, new_tracks) = old_keys.factorize(), new_keys.factorize()
    tracked = old.track.notna().to_numpy()[i] & new.track.notna().to_numpy()[j]
    votes = pd.DataFrame({"i": old_codes[i], "j": new_codes[j]})[tracked].value_counts()
    theirs, ours = _one_to_one(votes.reset_index())
    inherited = np.full(len(new_tracks), np.nan)
    inherited[ours] = old_tracks.get_level_values(1).to_numpy(float)[theirs]

    # The others are numbered on from the old ones, as two files may give one id to two people.
    unmatched = new.assign(track=new.track.astype(float).mask(~np.isnan(inherited[new_codes])))
    last = new.video.map(old.groupby("video").track.max()).to_numpy(float)
    fresh = np.fmax(last, -1) + unmatched.groupby("video").track.rank(method="dense").to_numpy()
    renumbered = np.where(np.isnan(inherited[new_codes]), fresh, inherited[new_codes])
    tracks = np.where(new.video.isin(old.video[stays]), renumbered, new.track.to_numpy(float))
    tracks[j] = np.where(np.isnan(tracks[j]), old.track.to_numpy(float)[i], tracks[j])
    return tracks

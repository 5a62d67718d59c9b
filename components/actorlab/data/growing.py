"""Adding an import to a dataset: its classes, its videos and its manifest. `merging` does the labels."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.classes import class_ids, has_one_action_each, renamed, renamed_ids, unlabelled_classes
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.merging import Merge, match_people
from actorlab.data.name_lists import flatten, gather, multi_hot
from actorlab.data.tables import SCHEMAS, stacked

SAME_BOX = 0.999  # the least IoU

log = logging.getLogger(__name__)


def with_origins(new: Dataset, old: Dataset | None) -> Dataset:
    """Record, for each video that the dataset lacks, the number of this import and the classes that occur in it."""
    known, number = (old.videos.video, max(old.origins.import_number, default=0) + 1) if old else ([], 1)
    videos = new.videos.video.reset_index(drop=True)
    positions, actions = flatten(new.boxes.actions)
    rows, numbers = pd.Index(videos).get_indexer(new.boxes.video)[positions], actions.set_categories(new.classes).codes
    classes = gather(rows, numbers, new.classes, np.zeros(len(videos), bool))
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
    labelled = set(flatten(old.videos.labelled)[1].categories)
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
    whole, part = renamed(old, ended), renamed(old.of_videos(videos), names)
    for name, other in names.items():
        log.warning("Renamed %s to %s%s.", name, other, "" if name in ended else " in the videos of this import")
    classes = whole.manifest.classes | {name: None for name in part.classes if name not in whole.classes}
    return joined(whole.of_videos(others.videos.video), part, whole.manifest).with_manifest(classes=classes)


def grown(old: Dataset, merge: Merge) -> Dataset:
    """The whole dataset after an import. Classes join by name, and those that no video is labelled for go."""
    new, kept, again = merge.new, merge.kept, merge.merged()
    others = old.of_videos(set(old.videos.video) - set(new.videos.video))
    again = replace(again, videos=_videos(old, again, kept), origins=stacked("origins", old.origins, new.origins))
    whole = joined(replace(others, origins=others.origins[:0]), again, old.manifest)
    whole = _with_classes_of(whole, new)

    sources = [part for part in (others, kept, new) if part.boxes.actions.notna().any()]
    single_label = sources and not any(part.manifest.multi_label for part in sources)
    left_out = old.manifest.left_out | new.manifest.left_out
    return whole.at(whole.keyframes).with_manifest(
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
    tables = {name: stacked(name, getattr(first, name), getattr(second, name)) for name in SCHEMAS}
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

"""Adding an import to a dataset."""

import logging
import re
from collections.abc import Collection

import pandas as pd

from actorlab.components.data.dataset import Dataset, Manifest
from actorlab.components.data.tables import to_frame, to_table
from actorlab.components.errors import UserError

log = logging.getLogger(__name__)


def grown(old: Dataset, new: Dataset, renamed_to: Collection[str]) -> Dataset:
    """Classes join by name. A video in both gets the new labels, and keeps its file, split and group."""
    _refuse_lookalikes(old.classes, [name for name in new.classes if name not in renamed_to])
    if bare := [name for name, number in new.manifest.classes.items() if _is_only_an_id(name, number, old)]:
        raise UserError(f"The classes {bare} are bare ids, which the dataset has names for. Import with --labels.")
    before = old.videos.set_index("video")
    videos = new.videos.set_index("video").astype({"split": object, "group": object})
    again = videos.index.intersection(before.index)
    _explain_corrections(before.loc[again], videos.loc[again])
    videos.update(before.loc[again, ["split", "group"]].astype(object))
    for limit in ("start", "end"):  # a correction need not repeat the range, if its labels still fit
        if videos[limit].isna().all():
            videos[limit] = _still_fitting(before, new)[limit]

    others = old.of_videos(set(before.index) - set(videos.index))
    # Another tool's detections stay true when only the labels change.
    proposals = [old.proposals[~old.proposals.video.isin(new.proposals.video)], new.proposals]
    parts = {name: [rows, getattr(new, name)] for name, rows in others.tables().items()}
    parts |= {"videos": [others.videos, videos.reset_index()], "proposals": proposals}
    tables = {name: pd.concat([to_frame(to_table(name, part)) for part in both]) for name, both in parts.items()}
    tables["videos"] = tables["videos"].sort_values("video", ignore_index=True)
    joined = Dataset(_joined_manifest(old, new, others), **tables)
    return joined.at(joined.keyframes)


def _is_only_an_id(name: str, number: int | None, old: Dataset) -> bool:
    return name == str(number) and name not in old.classes and number in old.manifest.classes.values()


def _explain_corrections(before: pd.DataFrame, after: pd.DataFrame) -> None:
    if len(before):
        log.info("Replaced the labels of %d videos. Each keeps its split and group, if it had one.", len(before))
    if any((before[column].isna() & after[column].notna()).any() for column in ("split", "group")):
        log.warning(
            "Some of them have a split or group for the first time, which may move them in or out of validation."
        )
    lost = {name for old, new in zip(before.labelled, after.labelled, strict=True) for name in set(old) - set(new)}
    if lost:
        log.warning(
            "The new labels do not have these classes, so they are now masked there: %s.", ", ".join(sorted(lost))
        )


def _still_fitting(before: pd.DataFrame, new: Dataset) -> pd.DataFrame:
    times = new.keyframes.groupby("video").seconds.agg(["min", "max"]).join(before[["start", "end"]])
    return times[~((times["min"] < times.start) | (times["max"] > times.end))]


def _joined_manifest(old: Dataset, new: Dataset, others: Dataset) -> Manifest:
    classes, taken = dict(old.manifest.classes), set(old.manifest.classes.values())
    added = {name: None if n in taken else n for name, n in new.manifest.classes.items() if name not in classes}
    if added:
        log.info("New classes, which are masked in the %d other videos: %s.", len(others.videos), ", ".join(added))
    with_actions = [part for part in (others, new) if part.boxes.actions.notna().any()]
    present = {*old.videos.video, *new.videos.video}
    return Manifest(
        sources=tuple(dict.fromkeys(old.manifest.sources + new.manifest.sources)),
        classes=classes | added,
        multi_label=any(part.manifest.multi_label for part in with_actions) or not with_actions,
        left_out={
            name: why for name, why in (old.manifest.left_out | new.manifest.left_out).items() if name not in present
        },
    )


def _refuse_lookalikes(known: list[str], arriving: list[str]) -> None:
    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    spelled = {letters(name): name for name in known}
    pairs = {name: spelled[letters(name)] for name in arriving if name not in known and letters(name) in spelled}
    if pairs:
        options = " ".join(f'--rename "{name}={other}"' for name, other in pairs.items())
        raise UserError(
            f"Some classes differ from the dataset's only in spelling. To join them, import with {options}. "
            "To keep one apart, rename it to itself."
        )

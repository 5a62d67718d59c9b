"""Joins several exports that are imported together, such as the jobs of one CVAT task."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from actorlab.data.geometry import SAME_PERSON_IOU, iou
from actorlab.data.importing.labels import ParsedLabels
from actorlab.data.tables import BOX

log = logging.getLogger(__name__)


def join_exports(labels: ParsedLabels, offered: Mapping[str, Collection[str]] | None = None) -> ParsedLabels:
    """Mask the classes that each video's project lacked, and keep once each person whom several files label.

    `offered` has, for each file, the labels, attributes and values that its project had to choose from.
    """
    return _deduplicate_people(_mask_unoffered_classes(labels, offered) if offered else labels)


def _mask_unoffered_classes(labels: ParsedLabels, offered: Mapping[str, Collection[str]]) -> ParsedLabels:
    """Mark a class as unlabelled in each video whose project did not offer it."""
    classes = {
        file: {name for name in labels.classes if name in words or name.partition(": ")[2] in words}
        for file, words in offered.items()
    }
    if all(len(names) == len(labels.classes) for names in classes.values()):
        return labels
    origins = pd.concat([labels.boxes, labels.keyframes])[["video", "file"]].dropna().drop_duplicates()
    labelled = {
        video: [name for name in labels.classes if any(name in classes[file] for file in files)]
        for video, files in origins.groupby("video").file
    }
    return replace(labels, labelled=labelled | dict(labels.labelled), exclusive=False)


def _deduplicate_people(labels: ParsedLabels) -> ParsedLabels:
    """Make the track ids of different files distinct, and keep once each person whom two files have on one frame.

    That person gets the actions of both files or, where a person can have only one, of the first file.
    """
    if "file" not in labels.boxes or labels.boxes.file.nunique() < 2:
        return labels
    boxes = labels.boxes.reset_index(drop=True)
    export = pd.Series(pd.factorize(boxes.file)[0])
    track = boxes.track.astype(float)
    id_counts = (track.groupby([boxes.video, export], observed=True).max() + 1).fillna(0)
    offsets = id_counts.groupby(level=0, observed=True).cumsum() - id_counts
    boxes["track"] = track + offsets.reindex(pd.MultiIndex.from_arrays([boxes.video, export])).to_numpy()

    keys = [boxes[name] for name in ("video", "frame" if "frame" in boxes else "seconds", "ignore") if name in boxes]
    shared = export.groupby(keys, observed=True).transform("nunique") > 1
    if not shared.any():
        return replace(labels, boxes=boxes)
    from scipy.optimize import linear_sum_assignment  # imported late, because it takes a third of a second

    corners = boxes[BOX].to_numpy(float)
    repeated: list[int] = []
    actions = [list(one) if pd.api.types.is_list_like(one) else None for one in boxes.actions]
    for _, of_frame in export[shared].groupby([key[shared] for key in keys], observed=True):
        known = np.empty(0, int)
        for _, of_file in of_frame.groupby(of_frame):
            added = of_file.index.to_numpy()
            overlap = np.nan_to_num(iou(corners[known, None], corners[added]))
            pairs = zip(*linear_sum_assignment(overlap, maximize=True), strict=True)
            same = {added[new]: known[old] for old, new in pairs if overlap[old, new] >= SAME_PERSON_IOU}
            for new, old in same.items():
                if (later := actions[new]) is not None and not (labels.exclusive and actions[old]):
                    actions[old] = list(dict.fromkeys((actions[old] or []) + later))
            repeated += same
            known = np.append(known, np.setdiff1d(added, list(same)))
    log.info("Several files label the same frames, so %d boxes that they share are kept once.", len(repeated))
    return replace(labels, boxes=boxes.assign(actions=actions).drop(index=repeated))

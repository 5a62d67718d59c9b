"""Imports CityPersons' MATLAB file, which has a cell for each image."""

from collections import Counter
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from actorlab.core.errors import UserError
from actorlab.data.geometry import xywh_to_xyxy
from actorlab.data.importing.frames import locate_stills
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import LabelOptions, choose_roles
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import DOCUMENT_LIMIT, require_size

CLASSES = ("ignore", "pedestrian", "rider", "sitting", "other", "group")


def read(files: LabelFiles, video_index: VideoIndex, options: LabelOptions) -> ParsedLabels:
    """Read the labels. As in the benchmark, pedestrians are people, and all other classes are ignore regions."""
    images = {name: rows for path in files.find(".mat") for name, rows in _load(path).items()}
    boxes = [(name, n, CLASSES[int(row[0])], row) for name, rows in images.items() for n, row in enumerate(rows)]
    counts = dict.fromkeys(CLASSES, 0) | Counter(label for _, _, label, _ in boxes)
    roles = choose_roles(counts, options, files.source, people=["pedestrian"], regions=CLASSES, are_actions=False)
    records = [
        BoxRecord(name, 0, xywh_to_xyxy(*row[1:5]), f"box {n}", roles.actions_of(label), ignore=label in roles.regions)
        for name, n, label, row in boxes
    ]
    keyframes, classes = locate_stills(images, video_index), dict.fromkeys(roles.classes)
    return ParsedLabels(records_to_rows(records, "seconds"), keyframes, classes, exclusive=True, signed_sizes=True)


def _load(source: Path) -> dict[str, np.ndarray]:
    require_size(source, DOCUMENT_LIMIT)
    try:
        (cells,) = (value for name, value in loadmat(source, simplify_cells=True).items() if not name.startswith("__"))
        # The file's small integer types would wrap around when a width is added.
        images = {
            canonical_name(cell["im_name"]): np.asarray(cell["bbs"], float).reshape(-1, 10)
            for cell in ([cells] if isinstance(cells, dict) else cells)
        }
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"{source} is not CityPersons' cells of im_name and bbs: {error!r}") from error
    if unknown := [name for name, rows in images.items() if not np.isin(rows[:, 0], range(len(CLASSES))).all()]:
        last = len(CLASSES) - 1
        raise UserError(f"Unknown class in {source}: they run from 0 to {last}. See {', '.join(unknown[:10])}.")
    return images

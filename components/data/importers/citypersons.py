"""CityPersons' MATLAB file: a cell for each image."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat

from actorlab.components.data.importers.records import Record, corners_of, to_rows
from actorlab.components.data.labels import Labels
from actorlab.components.data.reading.documents import DOCUMENT_LIMIT, require_size
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import UserError

PEDESTRIAN, LAST_CLASS = 1, 5


def read(source: Path, shelf: Shelf) -> Labels:
    """As in the benchmark, pedestrians are the people; riders, sitters, groups and the rest are ignore regions."""
    require_size(source, DOCUMENT_LIMIT)
    try:
        (cells,) = (value for name, value in loadmat(source, simplify_cells=True).items() if not name.startswith("__"))
        # The file's small integer types would wrap around when a width is added.
        images = {
            bare_name(cell["im_name"]): np.asarray(cell["bbs"], float).reshape(-1, 10)
            for cell in ([cells] if isinstance(cells, dict) else cells)
        }
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"{source} is not CityPersons' cells of im_name and bbs: {error!r}") from error
    if unknown := [name for name, rows in images.items() if not np.isin(rows[:, 0], range(LAST_CLASS + 1)).all()]:
        raise UserError(f"Unknown class in {source}: they run from 0 to {LAST_CLASS}. See {', '.join(unknown[:10])}.")
    shelf.open_stills(images)
    records = [
        Record(name, 0, corners_of(*row[1:5]), f"box {number}", ignore=row[0] != PEDESTRIAN)
        for name, rows in images.items()
        for number, row in enumerate(rows.tolist())
    ]
    return Labels(to_rows(records, "seconds"), keyframes=pd.DataFrame({"video": list(images), "seconds": 0.0}))

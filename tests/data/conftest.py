import io
import json
import zipfile

import pandas as pd
import pytest
from painted import paint, write_video
from PIL import Image

from actorlab.core.errors import raise_if_problems
from actorlab.data.dataset import Dataset
from actorlab.data.importers import read_labels
from actorlab.data.importing.labels import to_dataset
from actorlab.data.importing.roles import LabelOptions
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import open_label_files
from actorlab.data.tables import BOX


class WorkDir:
    """A user's folder: labels, a folder of videos, and the dataset that `import` makes of them."""

    def __init__(self, root, command):
        self.root, self.command = root, command
        self.videos, self.out = root / "my videos", root / "the dataset"
        self.videos.mkdir()

    def video(self, name="hall.mp4", frames=30, rate=10, size=(200, 100)):
        return write_video(self.videos / name, frames, rate=rate, size=size, options={"preset": "ultrafast"})

    def image(self, name, size=(200, 100), number=0):
        (self.videos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(paint(number, *size)).save(self.videos / name)

    def file(self, name, content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.root / name

    def zip(self, name, files):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for entry, text in files.items():
                archive.writestr(entry, text if isinstance(text, str | bytes) else json.dumps(text))
        return self.file(name, content.getvalue())

    def _run(self, label_format, source, options):
        return self.command("import", label_format, source, "--videos", self.videos, "--out", self.out, *options)

    def imports(self, label_format, source, *options):
        result = self._run(label_format, source, options)
        assert result.code == 0, result.err
        assert self.command("check", self.out).code == 0
        return Dataset.load(self.out)

    def refuses(self, label_format, source, *options):
        """Return the error message, and check that the dataset is unchanged."""
        before = self._contents()
        result = self._run(label_format, source, options)
        assert (result.code, self._contents()) == (2, before), result.err
        return result.err

    def reads(self, label_format, source, people=(), ignore=(), actions=(), fps=None, size=None, **options):
        """Return the labels as they are read, before the checks and the choice of keyframes, which are slow."""
        video_index, label_options = VideoIndex(self.videos, self.out, fps), LabelOptions(people, ignore, actions)
        with open_label_files(source) as files:
            found = read_labels(
                label_format, files, video_index, label_options, options, size=size, drop_person_ids=False
            )
            dataset = to_dataset(found, video_index, source, label_format)
            raise_if_problems([*found.problems, *video_index.problems], "Refused.")
        return dataset.at_keyframes(dataset.keyframes)

    def _contents(self):
        return {path: path.is_file() and path.read_bytes() for path in self.root.rglob("*")}

    @staticmethod
    def rows(table):
        """Return (seconds, corners, track[, actions]) of each box, with None for nulls."""
        return [
            (
                round(row["seconds"], 4),
                [round(row[corner], 4) for corner in BOX],
                None if pd.isna(row["track"]) else int(row["track"]),
                *(
                    [list(row["actions"]) if pd.api.types.is_list_like(row.get("actions")) else None]
                    * ("actions" in row)
                ),
            )
            for row in table.to_dict("records")
        ]


@pytest.fixture
def workdir(tmp_path, command):
    return WorkDir(tmp_path, command)

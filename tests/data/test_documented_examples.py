import re
import runpy
import shlex
from typing import get_args

import pytest
from tiny import ROOT

from actorlab.cli.import_labels import LabelFormat
from actorlab.data.dataset import Dataset


@pytest.mark.parametrize("label_format", get_args(LabelFormat))
def test_the_example_in_the_manual_works(workdir, command, monkeypatch, label_format):
    section = (ROOT / "docs/importing.md").read_text().split(f"\n### {label_format}\n")[1].split("\n#")[0]
    workdir.video()
    workdir.image("street.jpg")
    workdir.videos.rename(workdir.root / "videos")
    monkeypatch.chdir(workdir.root)
    for name, language, content in re.findall(r"^`(\S+)`\n```(\w+)\n(.*?)```", section, re.MULTILINE | re.DOTALL):
        path = workdir.file(name, content)
        if language == "python":
            runpy.run_path(str(path))
    result = command(*shlex.split(re.search(r"```sh\nactorlab (.*)", section)[1]))
    assert result.code == 0, result.err
    assert len(Dataset.load(workdir.root / "data").boxes) > 0

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.core.errors import UserError
from actorlab.data.importing.add import read_groups

GROUPS = {"run/a b": "film 1", "sit/é": "007"}


@pytest.mark.parametrize(
    "text",
    [
        "video,group\nrun/a b,film 1\nsit/é,007\n",
        "run/a b,film 1\nsit/é,007",
        "\ufeffVideo;Group\r\nrun/a b;film 1\r\n;\r\nsit/é;007\r\n",
        "My groups\n\nGROUP\tnote\tVIDEO\nfilm 1\t\trun/a b\n007\tx\tsit/é\n",
        ' video , group \n"run/a b.mp4", "film 1"\nsit\\é.AVI, 007 \nother,ignored\n',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "groups.csv").write_bytes(text.encode())
    assert read_groups(tmp_path / "groups.csv", list(GROUPS)) == GROUPS


names = st.text('ab ,;"|é-', min_size=1).map(lambda text: f"x{text}x")


@given(st.dictionaries(names, names, min_size=1), st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, groups, separator):
    path = tmp_path_factory.getbasetemp() / "groups.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("video", "group"), *groups.items()])
    assert read_groups(path, list(groups)) == groups


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"run/a b,1\n", "no group.*\n.*sit/é"),
        ("run/a b,1\nsit/é,2\nrun/a b,3\n".encode(), "row 3: run/a b is in 1 and in 3"),
        ("run/a b,1\nsit/é,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults(tmp_path, content, message):
    (tmp_path / "groups.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_groups(tmp_path / "groups.csv", list(GROUPS))

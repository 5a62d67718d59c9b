from concurrent.futures import ThreadPoolExecutor

from actorlab.components.atomic import replacing


def test_writers_of_one_folder_neither_fail_nor_mix(tmp_path):
    def write(number):
        with replacing(tmp_path / "result") as draft:
            draft.mkdir()
            for name in "abcdefgh":
                (draft / name).write_text(str(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(200)))
    contents = [path.read_text() for path in (tmp_path / "result").iterdir()]
    assert (len(contents), len(set(contents)), len(list(tmp_path.iterdir()))) == (8, 1, 1)

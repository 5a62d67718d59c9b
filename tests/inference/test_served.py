"""The served model's limits, without a server."""

import pandas as pd
import pytest
from painted import write_video

pytestmark = pytest.mark.slow


@pytest.fixture
def ask(bundle, monkeypatch):
    from mlflow.pyfunc.model import PythonModelContext

    from actorlab.runtime.mlflow.serving import ServedModel

    monkeypatch.setenv("ACTORLAB_MAX_MEGAPIXELS", "0.02")
    monkeypatch.setenv("ACTORLAB_MAX_KEYFRAMES", "10")
    (model := ServedModel()).load_context(context := PythonModelContext({"bundle": str(bundle)}, {}))
    options = {"interval": 1.0, "output": "predictions", "name": ""}
    return lambda content: model.predict(context, pd.DataFrame({"video": [content]}), options)


def test_a_later_frame_is_held_to_the_limit_on_pixels(ask, tmp_path):
    small, large = (write_video(tmp_path / "part.ts", 10, size=size).read_bytes() for size in ((64, 48), (200, 150)))
    assert len(ask(small))
    with pytest.raises(Exception, match=r"0\.03 megapixels, and the server's ACTORLAB_MAX_MEGAPIXELS is 0\.02"):
        ask(small + large + small)


def test_a_jump_in_the_clock_counts_for_no_keyframes(ask, tmp_path):
    video = write_video(tmp_path / "jump.mkv", 30, rate=10, millis=[100 * n + 600_000 * (n >= 15) for n in range(30)])
    assert ask(video.read_bytes()).seconds.unique().tolist() == [0, 1, 602]
    with pytest.raises(Exception, match="MAX_KEYFRAMES"):
        ask(write_video(tmp_path / "time-lapse.mkv", 3, millis=[0, 60_000, 120_000]).read_bytes())

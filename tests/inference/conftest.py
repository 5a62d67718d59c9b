import shutil

import pytest
from tiny import save_random_action_model, save_random_detector

from actorlab.data.sample import CLASSES
from actorlab.inference.bundle import ClassesCard, make_bundle
from actorlab.models.detection.detector import load_detector
from actorlab.models.detection.ensemble import Ensemble, EnsembleCard


@pytest.fixture(scope="session")
def bundle(prepared, tmp_path_factory):
    """An untrained model with an untrained detector, whose own folder is then removed.

    Everyone does its first two actions, and nobody the others.
    """
    folder, classes = tmp_path_factory.mktemp("model"), ("=1+1", "<b>sit</b>", *CLASSES[2:])
    model = save_random_action_model(prepared, folder / "action", classes=classes)
    detectors = {"detr": load_detector(save_random_detector(folder / "detr"), None)}
    card = ClassesCard(thresholds={name: float(n > 1) for n, name in enumerate(classes)}, ids={"jump": 40})
    make_bundle(
        model, Ensemble(EnsembleCard(members={"detr": {}}, threshold=0.5), detectors), folder / "bundle", None, card
    )
    shutil.rmtree(folder / "detr")
    return folder / "bundle"

"""The `train-action` stage, which trains the action model."""

from actorlab.core.paths import fresh_copy, remove_tree, staged_write
from actorlab.models.action.model import copy_model
from actorlab.pipeline.action_training import TRAINING_CODE, TRAINING_SECTIONS, train_model
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import Stage


def train_action(session: Session) -> None:
    """Train the action model, and keep the weights that do best on the validation videos."""
    destination = session.destination(STAGE.name)
    output = session.writing(STAGE.name, destination)
    # A job leaves its model here, so that the pipeline can record it at home without training it again.
    from_job = session.cache / "for-dvc" / session.key(STAGE.name)
    if session.dvc_stage and from_job.exists():
        with fresh_copy(from_job) as model, output as draft:
            copy_model(model, draft)
        remove_tree(from_job)
        print(f"The model that a job trained is now in {destination}.")
    else:
        copies = [staged_write(from_job)] if session.storage and not session.dvc_stage else []
        train_model(session, STAGE.name, [output, *copies])
        print(f"Trained the model in {destination}.")


# The starting weights, the backbone's files, extra datasets and proposals reach this stage through `bank`.
STAGE = Stage(
    name="train-action",
    run=train_action,
    output="models/action",
    sections=TRAINING_SECTIONS,
    code=TRAINING_CODE,
    after=("prepare", "bank"),
)

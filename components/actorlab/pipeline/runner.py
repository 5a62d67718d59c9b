"""Running stages: one for a command, or all that are out of date for `actorlab run`."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.pipeline.dvc_file import SYNC_COMMAND, fixed_deps, named_deps
from actorlab.pipeline.scaffold import sync_workspace
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import Stage, recorded_key
from actorlab.pipeline.stages import STAGES, get_stage
from actorlab.runtime.dvc.repo import DvcStage, load_stage, open_repo, plan_stages
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.layout import DATA
from actorlab.runtime.ray.cluster import keep_cluster
from actorlab.runtime.ray.training import preload_training_workers

log = logging.getLogger(__name__)


def run_stage(name: str, session: Session) -> None:
    """Run one stage, whether or not its result is up to date."""
    sync_workspace(session.root)
    if session.dvc_stage == name:
        _record_new_deps(session, name)
    get_stage(name).run(session)


def run_pipeline(target: str | None = None, overrides: Sequence[str] = (), root: Path | None = None) -> list[str]:
    """Run the stages up to `target` that are out of date, in this process, and return their names.

    They are recorded in dvc.lock as `dvc repro` would record them. A stage that the overrides reach is not: its result
    goes under runs/. DVC itself runs the user's own stages.
    """
    session, has_run = Session(overrides, root), []
    if session.settings.split != "val" or session.settings.model:
        raise UserError("The pipeline takes neither `split` nor `model`. Give those to `actorlab evaluate`.")
    if job_has_working_dir():
        return _run_in_job(session, target)
    sync_workspace(session.root)
    # The user's stages may call this environment's programs, whether or not it is activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with open_repo(session.root) as repo, keep_cluster():
        root, opened_with = session.root, _settings_and_data(session.root)
        for step in plan_stages(repo, target):
            # dvc.lock records these files as they are now, so an edit made during an earlier stage must count.
            if (now := _settings_and_data(root)) != opened_with:
                session, opened_with = Session(overrides, root), now
            if step.runs(SYNC_COMMAND):
                if step.has_changed():
                    with step.recording():
                        pass
            elif step.name not in STAGES or not step.runs(get_stage(step.name).command):
                if step.reproduce():
                    has_run.append(step.name)
                    session = Session(overrides, root)  # it may have changed the data or a named file
            elif _update(get_stage(step.name), step, session, will_train=target is None):
                has_run.append(step.name)
    return has_run


def _settings_and_data(root: Path) -> list[bytes]:
    return [path.read_bytes() for path in (root / "params.yaml", root / f"{DATA}.dvc") if path.exists()]


def _update(stage: Stage, step: DvcStage, session: Session, will_train: bool) -> bool:
    """Bring one stage up to date, and return whether that took any work."""
    recorded = session.for_dvc(stage.name)
    missing = sorted(dep for dep in step.deps if not (session.root / dep).exists())
    # An earlier result is missing only if the overrides sent it to runs/. DVC cannot record a stage without it.
    if not recorded.follows_params(stage.name, *stage.overrides) or set(missing) & set(fixed_deps(stage)):
        return _run_unless_found(stage, session.changed())
    if missing:
        raise UserError(f"The stage {stage.name} needs {', '.join(missing)}, which is missing. Try `dvc pull`.")
    is_unregistered = stage.is_unregistered or (lambda session: False)
    if not step.has_changed() and _has_right_key(stage, recorded) and not is_unregistered(recorded):
        return False
    if found := _reusable_result(stage, step, recorded):
        with step.recording():
            if found != (output := recorded.output(stage.name)):
                log.info("Stage '%s' takes its result from %s.", stage.name, found)
                with atomic_write(output) as draft:
                    shutil.copytree(found, draft)
        return found != output
    is_restored = step.restore() and _has_right_key(stage, recorded)
    with step.recording():
        if is_restored:
            log.info("Stage '%s' was restored from DVC's run cache.", stage.name)
        else:
            log.info("Running stage '%s':", stage.name)
            if will_train and stage.name == "prepare":  # the trainings' workers are slow to start
                preload_training_workers(max(1, len(session.settings.detector.members)))
            stage.run(recorded)
    return True


def _has_right_key(stage: Stage, session: Session) -> bool:
    """DVC records inputs as they are after a run, so it can take a stale result for fresh. The result's key cannot."""
    return not stage.output or recorded_key(session.output(stage.name)) == session.key(stage.name)


def _reusable_result(stage: Stage, step: DvcStage, session: Session) -> Path | None:
    """Find a result with the right key: a command may have made it, or only `train.loaders` may have changed."""
    declared = {*fixed_deps(stage), *named_deps(stage, session.settings, session.root)}
    has_users_inputs = step.deps - declared or step.params - set(stage.sections)  # which the key does not cover
    if stage.dvc_outputs or has_users_inputs or step.has_modified_outputs():
        return None
    found = session.find(stage.name)
    return found if found and recorded_key(found) == session.key(stage.name) else None


def _run_unless_found(stage: Stage, session: Session) -> bool:
    if stage.output and session.find(stage.name):
        return False
    log.info("Running stage '%s':", stage.name)
    stage.run(session)
    return True


def _run_in_job(session: Session, target: str | None) -> list[str]:
    """A job's folder is no DVC repository and does not last, so results are found in the storage and go there."""
    if target and target not in STAGES:
        raise UserError(f"A job with --working-dir can run only these stages: {', '.join(STAGES)}.")
    needed = session.lineage(target) if target else STAGES
    with keep_cluster():
        return [name for name in STAGES if name in needed and _run_unless_found(get_stage(name), session.changed())]


def _record_new_deps(session: Session, running: str) -> None:
    """Complete the entries in dvc.lock of the stages before this one.

    When params.yaml names a new file, `dvc repro` has read dvc.yaml before the file is added to it, and so records the
    stage without that dependency. It would run the stage a second time, and might have restored a stale result.
    """
    lock = session.root / "dvc.lock"
    entries = YAML(typ="safe").load(lock)["stages"] if lock.exists() else {}
    for name in session.lineage(running).keys() & entries.keys() - {running}:
        known = {dep["path"] for dep in entries[name].get("deps", ())}
        if new := set(named_deps(get_stage(name), session.settings, session.root)) - known:
            earlier = session.without_overrides().for_dvc(name)
            with open_repo(session.root) as repo:
                step = load_stage(repo, name)
                if recorded_key(earlier.output(name)) == earlier.key(name):
                    step.record_deps(new)
                elif step.runs(get_stage(name).command):
                    raise UserError(
                        f"The stage {name} reads {', '.join(sorted(new))}, which dvc.yaml did not list when DVC "
                        "started. It does now, so run `dvc repro` again."
                    )

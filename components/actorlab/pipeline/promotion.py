"""Deciding whether a registered version becomes the champion."""

from contextlib import ExitStack

from actorlab.core.atomic import scratch_folder
from actorlab.core.paths import share_with_nodes
from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.gate import GateCheck, challenger_checks, first_model_checks, latency_check
from actorlab.inference.latency import measure_latency_ms
from actorlab.pipeline.comparison import Candidate, score_candidates, write_comparison
from actorlab.pipeline.loading import open_model
from actorlab.pipeline.scoring import make_bootstrap
from actorlab.pipeline.session import Session
from actorlab.runtime.mlflow.champions import ChampionHistory
from actorlab.runtime.mlflow.tracking import TrackedRun, tracked
from actorlab.runtime.ray.executor import map_on_cluster

type Outcome = dict[str, object]


def roll_back(history: ChampionHistory) -> Outcome:
    """Restore the previous champion."""
    was, now = history.roll_back()
    print(f"Rolled back version {was}." if was else "The champion had been deleted.")
    return {"decision": "rolled back", "version": was, "champion": now}


def judge_version(session: Session, history: ChampionHistory, version: str, force: bool) -> Outcome:
    """Put a version through the gate, record the decision with its evidence, and promote the version if it passes."""
    champion = history.champion()
    if version == champion:
        print(f"Version {version} is the champion already.")
        return {"decision": "unchanged", "version": version, "champion": champion}
    if champion is None and not force:
        history.require_no_earlier_champion()
    with tracked(session, "promote") as run, ExitStack() as downloads:
        uris = [f"models:/{history.name}/{one}" for one in (champion, version) if one]
        models = [] if force else [Candidate(uri, downloads.enter_context(open_model(uri))) for uri in uris]
        checks = _run_checks(session, models, run) if models else []
        decision = "forced" if force else "promoted" if all(check.passed for check in checks) else "rejected"
        evidence: Outcome = {
            "against": champion,
            "checks": [check._asdict() for check in checks],
            "data": session.data_version.hash,
            "run": run.id,
        }
        history.require_champion(champion)
        history.record(version, decision, evidence)
        if decision != "rejected":
            history.set_champion(version)
        run.tag("mlflow.note.content", "\n\n".join([f"Version {version}: {decision}.", *(one.words for one in checks)]))
    verdict = "promoted without checks" if force else decision
    print(
        f"Version {version} is {verdict}"
        + (f", against version {champion}." if champion else ". There was no champion.")
    )
    for check in checks:
        print(f"  {'Passed' if check.passed else 'FAILED'}: {check.words}")
    return {"decision": decision, "version": version, "champion": history.champion(), **evidence}


def _run_checks(session: Session, models: list[Candidate], run: TrackedRun) -> list[GateCheck]:
    """`models` are the champion, if there is one, and then the challenger."""
    settings, predictions, challenger = session.settings.promote, score_candidates(session, models), models[-1]
    run.report(0, {"val/map": predictions[-1].metrics.map})
    if len(models) == 1:
        checks = first_model_checks(predictions[0], settings)
    else:
        before, after = predictions
        comparison = Comparison.of(before, after, make_bootstrap(session, before.truth))
        checks = challenger_checks(after, before, comparison, settings)
        if models[0].has_detector and not challenger.has_detector:
            message = "The champion carries a detector, and this version has none."
            checks.append(GateCheck("detector", False, None, 1, message))
        if comparison:
            with scratch_folder() as scratch:
                write_comparison(session, models, comparison, scratch / "report")
                run.attach(scratch / "report", "report")
    if settings.max_latency_ms:
        keyframes, entries = predictions[-1].truth.keyframes, session.prepared().entries
        model = share_with_nodes(challenger.folder, session.cache / "timed")
        milliseconds = measure_latency_ms(model, keyframes, entries, map_on_cluster)
        checks.append(latency_check(milliseconds, settings.max_latency_ms))
    return checks

"""DVC's repository and pipeline, driven from this process. DVC is imported late, as `predict` does not need it."""

import logging
from collections.abc import Collection, Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actorlab.core.errors import UserError


@contextmanager
def open_repo(root: Path, in_root: bool = True, create: bool = False) -> Iterator[Any]:
    """Yield DVC's `Repo`, with its hints silenced and its errors as ours. Its commands need the root as the folder."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.WARNING)
    root = root.resolve()
    try:
        # A result must not go unrecorded because `dvc push` holds the lock when its training ends.
        with (
            chdir(root) if in_root else nullcontext(),
            Repo.init(str(root)) if create else Repo(str(root), _wait_for_lock=True) as repo,
        ):
            yield repo
    except DvcException as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise UserError(f"DVC says: {error}{cause}") from error


@dataclass(frozen=True)
class DvcStage:
    """A stage as DVC has loaded it. DVC's lock is held only while its files are read or written, not during work."""

    stage: Any

    @property
    def name(self) -> str:
        """Its name in dvc.yaml, or the name of its `.dvc` file."""
        return self.stage.addressing

    @property
    def deps(self) -> set[str]:
        """The paths that it depends on, apart from files of parameters."""
        return {dep.def_path for dep in self.stage.deps if dep not in self.stage.params}

    @property
    def params(self) -> set[str]:
        """The parameters that it depends on. A file that is tracked whole counts as one."""
        return {name for dep in self.stage.params for name in dep.params or [dep.def_path]}

    def runs(self, command: str) -> bool:
        """Tell whether DVC would run this very command for it."""
        return self.stage.cmd == command and not self.stage.frozen

    def has_changed(self) -> bool:
        """Tell whether `dvc repro` would run it."""
        with self._locked():
            return self.stage.changed()

    def has_modified_outputs(self) -> bool:
        """Tell whether its outputs are not those that dvc.lock records for the present inputs."""
        with self._locked():
            return not self.stage.changed_deps() and self.stage.changed_outs()

    def reproduce(self) -> bool:
        """Have DVC run it, if it has changed. Return whether it had."""
        with self._locked():
            if has_run := self.stage.reproduce() is not None:
                self.stage.dump(update_pipeline=False)
        return has_run

    def restore(self) -> bool:
        """Delete its outputs, as DVC does before a run, and return whether DVC's run cache could replace them."""
        from dvc.stage.cache import RunCacheNotFoundError

        with self._locked():
            self.stage.remove_outs(ignore_remove=False, force=False)
            if self._uses_run_cache:
                with suppress(RunCacheNotFoundError):
                    self.stage.repo.stage_cache.restore(self.stage)
                    return True
        return False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record in dvc.lock the inputs as they are before this block, and the outputs as they are after it."""
        with self._locked():
            self.stage.save_deps()
        yield
        with self._locked():
            self.stage.save_outs()
            self.stage.md5 = self.stage.compute_md5()
            if self._uses_run_cache:
                self.stage.repo.stage_cache.save(self.stage)
            self.stage.commit()
            self.stage.dump(update_pipeline=False)

    def record_deps(self, paths: Collection[str]) -> None:
        """Add these dependencies to its entry in dvc.lock, and leave the rest of that as it is."""
        for dep in self.stage.deps:
            if dep.def_path in paths:
                dep.save()
        self.stage.dump(update_pipeline=False)

    @property
    def _uses_run_cache(self) -> bool:
        """As in DVC, a stage with an output that is not cached must really run."""
        return all(out.use_cache or out.is_metric or out.is_plot for out in self.stage.outs)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from dvc.repo import lock_repo

        with lock_repo(self.stage.repo), self.stage.repo.scm_context(quiet=True):
            yield


def plan_stages(repo: Any, target: str | None) -> list[DvcStage]:
    """Return the stages that `dvc repro [TARGET]` would look at, in its order."""
    from dvc.repo.reproduce import get_active_graph, plan_repro

    targets = repo.stage.collect(target or "dvc.yaml")
    return [DvcStage(stage) for stage in plan_repro(get_active_graph(repo.index.graph), targets)]


def load_stage(repo: Any, name: str) -> DvcStage:
    """Return one stage of dvc.yaml."""
    return DvcStage(repo.stage.get_target(name))

"""The champion of a registered model, its earlier champions and the promotion decisions, as kept in MLflow."""

import json
from dataclasses import dataclass

from mlflow import MlflowClient

from actorlab.core.errors import UserError
from actorlab.runtime.mlflow.registry import ALIAS

CHAMPION = "champion"
HISTORY = "actorlab.champions"  # a tag on the model: the versions that were champion, oldest first
# A tag on a version, with the latest decision. The same name with `.1`, `.2` and so on holds each with its evidence.
DECISION = "actorlab.promotion"


@dataclass(frozen=True)
class ChampionHistory:
    """Reads and moves the `champion` alias of the registered model `name`, and records its history in tags."""

    client: MlflowClient
    name: str

    def candidate(self) -> str:
        """Return the candidate's version. Raise `UserError` if there is none."""
        is_registered = self.client.search_registered_models(f"name = '{self.name}'")
        if not is_registered or not (version := self._version_with(ALIAS)):
            raise UserError(f"There is no models:/{self.name}@{ALIAS}. Run `actorlab run`, which registers one.")
        return version

    def champion(self) -> str | None:
        """Return the champion's version, or None."""
        return self._version_with(CHAMPION)

    def record(self, version: str, decision: str, evidence: dict[str, object]) -> None:
        """Store a decision and its evidence on a version, beside the earlier decisions."""
        count = sum(key.startswith(f"{DECISION}.") for key in self.client.get_model_version(self.name, version).tags)
        details = json.dumps({"decision": decision, **evidence}, ensure_ascii=False)
        self.client.set_model_version_tag(self.name, version, f"{DECISION}.{count + 1}", details)
        self.client.set_model_version_tag(self.name, version, DECISION, decision)

    def require_champion(self, expected: str | None) -> None:
        """Raise `UserError` if the champion is no longer the one that the candidate was checked against."""
        if (found := self.champion()) != expected:
            raise UserError(
                f"Version {found} became the champion while this one was being checked. Run `actorlab promote` again."
            )

    def require_no_earlier_champion(self) -> None:
        """Raise `UserError` if there was a champion, so that deleting it does not let a candidate pass as the first."""
        if history := self._history():
            raise UserError(
                f"The champion or its alias was deleted, but version {history[-1]} was one before it. "
                "Restore that version with `actorlab promote --rollback`."
            )

    def set_champion(self, version: str) -> None:
        """Make a version the champion, and append it to the history."""
        self._save([*self._history(), version])

    def roll_back(self) -> tuple[str | None, str]:
        """Restore the previous champion. Return the replaced version (None if it was deleted) and the restored one."""
        champion, history = self.champion(), self._history()
        while history and history[-1] == champion:
            history.pop()
        if not history:
            raise UserError(f"{self.name} has no earlier champion to go back to.")
        self._save(history)
        if champion:
            self.record(champion, "rolled back", {"for": history[-1]})
        self.record(history[-1], "restored", {"after": champion})
        return champion, history[-1]

    def _history(self) -> list[str]:
        """Return the champions that still exist. The present one is last, even if its alias was set by hand."""
        existing = {str(one.version) for one in self.client.search_model_versions(f"name = '{self.name}'")}
        recorded = self.client.get_registered_model(self.name).tags.get(HISTORY, "").split()
        history, champion = [version for version in recorded if version in existing], self.champion()
        return history if champion is None or history[-1:] == [champion] else [*history, champion]

    def _save(self, history: list[str]) -> None:
        self.client.set_registered_model_alias(self.name, CHAMPION, history[-1])
        self.client.set_registered_model_tag(self.name, HISTORY, " ".join(history))

    def _version_with(self, alias: str) -> str | None:
        version = self.client.get_registered_model(self.name).aliases.get(alias)
        return None if version is None else str(version)

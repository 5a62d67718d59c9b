"""Which version of a registered model is the champion, and which were before it."""

import json
from dataclasses import dataclass

from mlflow import MlflowClient

from actorlab.core.errors import UserError
from actorlab.runtime.mlflow.registry import ALIAS

CHAMPION = "champion"
HISTORY = "actorlab.champions"  # on the model: its champions' versions, oldest first
DECISION = "actorlab.promotion"  # on a version: the latest. With a number after it, each one and its evidence


@dataclass(frozen=True)
class ChampionHistory:
    client: MlflowClient
    name: str

    def candidate(self) -> str:
        if not self.client.search_registered_models(f"name = '{self.name}'") or not (version := self._holder(ALIAS)):
            raise UserError(f"There is no models:/{self.name}@{ALIAS}. Run `dvc repro` or `actorlab register`.")
        return version

    def champion(self) -> str | None:
        return self._holder(CHAMPION)

    def record(self, version: str, decision: str, evidence: dict[str, object]) -> None:
        """Beside the earlier decisions on that version."""
        count = sum(key.startswith(f"{DECISION}.") for key in self.client.get_model_version(self.name, version).tags)
        details = json.dumps({"decision": decision, **evidence}, ensure_ascii=False)
        self.client.set_model_version_tag(self.name, version, f"{DECISION}.{count + 1}", details)
        self.client.set_model_version_tag(self.name, version, DECISION, decision)

    def require_champion(self, expected: str | None) -> None:
        if (found := self.champion()) != expected:
            raise UserError(f"Version {found} became the champion while this one was being judged. Promote again.")

    def require_no_earlier_champion(self) -> None:
        """Deleting the champion must not let the next candidate pass as a first model."""
        if line := self._line():
            raise UserError(
                f"The champion is gone, but version {line[-1]} was one before it. Run `promote --rollback`."
            )

    def set_champion(self, version: str) -> None:
        self._set([*self._line(), version])

    def roll_back(self) -> tuple[str | None, str]:
        """The champion that was, unless it had been deleted, and the one that is."""
        champion, line = self.champion(), self._line()
        while line and line[-1] == champion:
            line.pop()
        if not line:
            raise UserError(f"{self.name} has no earlier champion to go back to.")
        self._set(line)
        if champion:
            self.record(champion, "rolled back", {"for": line[-1]})
        self.record(line[-1], "restored", {"after": champion})
        return champion, line[-1]

    def _line(self) -> list[str]:
        """The champions that still exist. It ends with the present one, even if its alias was set by hand."""
        existing = {str(one.version) for one in self.client.search_model_versions(f"name = '{self.name}'")}
        recorded = self.client.get_registered_model(self.name).tags.get(HISTORY, "").split()
        line, champion = [version for version in recorded if version in existing], self.champion()
        return line if champion is None or line[-1:] == [champion] else [*line, champion]

    def _set(self, line: list[str]) -> None:
        self.client.set_registered_model_alias(self.name, CHAMPION, line[-1])
        self.client.set_registered_model_tag(self.name, HISTORY, " ".join(line))

    def _holder(self, alias: str) -> str | None:
        version = self.client.get_registered_model(self.name).aliases.get(alias)
        return None if version is None else str(version)

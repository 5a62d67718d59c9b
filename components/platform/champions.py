"""Which version of a registered model is the champion, and which were before it."""

import json
from dataclasses import dataclass

from mlflow import MlflowClient

from actorlab.components.errors import UserError
from actorlab.components.platform.registry import ALIAS

CHAMPION = "champion"
SUCCESSION = "actorlab.champions"  # on the model: its champions' versions, oldest first
DECISION, EVIDENCE = "actorlab.promotion", "actorlab.promotion.evidence"  # on a version


@dataclass(frozen=True)
class Succession:
    client: MlflowClient
    name: str

    def candidate(self) -> str:
        if not self.client.search_registered_models(f"name = '{self.name}'") or not (version := self._holder(ALIAS)):
            raise UserError(f"There is no models:/{self.name}@{ALIAS}. Run `dvc repro` or `actorlab register`.")
        return version

    def champion(self) -> str | None:
        return self._holder(CHAMPION)

    def record(self, version: str, decision: str, evidence: dict[str, object]) -> None:
        self.client.set_model_version_tag(self.name, version, DECISION, decision)
        self.client.set_model_version_tag(self.name, version, EVIDENCE, json.dumps(evidence, ensure_ascii=False))

    def require_champion(self, expected: str | None) -> None:
        if (found := self.champion()) != expected:
            raise UserError(f"Version {found} became the champion while this one was being judged. Promote again.")

    def crown(self, version: str) -> None:
        self._set([*self._line(), version])

    def roll_back(self) -> tuple[str, str]:
        """The champion that was, and the one that is. A version that has since been deleted is passed over."""
        existing = {str(one.version) for one in self.client.search_model_versions(f"name = '{self.name}'")}
        line = [version for version in self._line() if version in existing]
        if len(line) < 2:
            raise UserError(f"{self.name} has no earlier champion to go back to.")
        self._set(line[:-1])
        self.client.set_model_version_tag(self.name, line[-1], DECISION, "rolled back")
        return line[-1], line[-2]

    def _line(self) -> list[str]:
        """It ends with the present champion, even one whose alias was set by hand."""
        line, champion = self.client.get_registered_model(self.name).tags.get(SUCCESSION, "").split(), self.champion()
        return line if champion is None or line[-1:] == [champion] else [*line, champion]

    def _set(self, line: list[str]) -> None:
        self.client.set_registered_model_alias(self.name, CHAMPION, line[-1])
        self.client.set_registered_model_tag(self.name, SUCCESSION, " ".join(line))

    def _holder(self, alias: str) -> str | None:
        version = self.client.get_registered_model(self.name).aliases.get(alias)
        return None if version is None else str(version)

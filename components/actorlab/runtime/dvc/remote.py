"""Reading what `dvc push` has sent, with no git repository and no copy of the rest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import map_in_threads
from actorlab.runtime.storage.s3 import S3Path, Service

NO_REMOTE = (
    "Other nodes read the data from DVC's default remote, which must be on S3, without `version_aware`. "
    "Run `dvc remote add --default storage s3://BUCKET/dvc` and `dvc push`."
)


@dataclass(frozen=True)
class DvcRemote:
    place: S3Path

    @classmethod
    def from_workspace(cls, root: Path) -> DvcRemote | None:
        """The workspace's default remote, if we can read it."""
        from dvc.config import Config

        config = Config(str(root / ".dvc"))
        remote = config["remote"].get(config["core"].get("remote"), {})
        if not remote.get("url", "").startswith("s3://") or remote.get("version_aware"):
            return None
        service = Service(remote.get("endpointurl"), remote.get("profile"), remote.get("region"))
        return cls(S3Path.at(remote["url"], service))

    def __str__(self) -> str:
        return str(self.place)

    def require_access(self) -> None:
        self.place.require_access()

    def file(self, md5: str) -> S3Path:
        return replace(self.place / f"files/md5/{md5[:2]}/{md5[2:]}", md5=md5)

    def list_files(self, folder_hash: str) -> dict[str, str] | None:
        """The MD5 of each file, by its path in the folder. DVC pushes this last, so None means not all is there."""
        if not self.file(folder_hash).exists():
            return None
        return {file["relpath"]: file["md5"] for file in json.loads(self.file(folder_hash).read_bytes())}

    def pull(self, files: Mapping[str, str], folder: Path) -> None:
        def pull_one(name: str) -> None:
            if not self.file(files[name]).exists():
                raise UserError(f"{name} is not in {self.place}. Run `dvc push`.")
            with atomic_write(folder / name) as draft:
                self.file(files[name]).download(draft)

        map_in_threads(pull_one, files)

"""Reading what `dvc push` has sent, with no git repository and no copy of the rest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from actorlab.core.atomic import replacing
from actorlab.core.errors import UserError
from actorlab.core.places import side_by_side
from actorlab.runtime.storage.s3 import S3Place
from actorlab.runtime.storage.service import Service

NO_REMOTE = (
    "Other nodes read the data from DVC's default remote, which must be on S3, without `version_aware`. "
    "Run `dvc remote add --default storage s3://BUCKET/dvc` and `dvc push`."
)


@dataclass(frozen=True)
class DvcRemote:
    place: S3Place

    @classmethod
    def of(cls, root: Path) -> DvcRemote | None:
        """The workspace's default remote, if we can read it."""
        from dvc.config import Config

        config = Config(str(root / ".dvc"))
        remote = config["remote"].get(config["core"].get("remote"), {})
        if not remote.get("url", "").startswith("s3://") or remote.get("version_aware"):
            return None
        service = Service(remote.get("endpointurl"), remote.get("profile"), remote.get("region"))
        return cls(S3Place.at(remote["url"], service))

    def file(self, md5: str) -> S3Place:
        return replace(self.place / f"files/md5/{md5[:2]}/{md5[2:]}", md5=md5)

    def listing(self, folder_hash: str) -> dict[str, str] | None:
        """The MD5 of each file, by its path in the folder. DVC pushes this last, so None means not all is there."""
        if not self.file(folder_hash).exists():
            return None
        return {file["relpath"]: file["md5"] for file in json.loads(self.file(folder_hash).read_bytes())}

    def pull(self, files: Mapping[str, str], folder: Path) -> None:
        def pull_one(name: str) -> None:
            if not self.file(files[name]).exists():
                raise UserError(f"{name} is not in {self.place}. Run `dvc push`.")
            with replacing(folder / name) as draft:
                self.file(files[name]).download(draft)

        side_by_side(pull_one, files)

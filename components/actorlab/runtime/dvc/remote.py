"""Reading what `dvc push` has sent, with no git repository and no copy of the other files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dvc.config import Config
from dvc.data_cloud import Remote
from dvc_data.hashfile.db import HashFileDB
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.tree import Tree
from dvc_s3 import S3FileSystem

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import map_in_threads
from actorlab.runtime.storage.s3 import S3Path
from actorlab.runtime.storage.service import S3Service, s3_request

NO_REMOTE = (
    "Other nodes read the data from DVC's default remote, which must be on S3, without `version_aware`. "
    "Run `dvc remote add --default storage s3://BUCKET/dvc` and `dvc push`."
)


@dataclass(frozen=True)
class DvcRemote:
    """A DVC remote on S3, whose files are found by their hashes. It holds no secret, so it can go to other nodes.

    DVC's object database finds the objects and reads the listings of folders. Its `DVCFileSystem` would need the
    repository, which other nodes do not have.
    """

    root: S3Path

    @classmethod
    def from_workspace(cls, workspace: Path) -> DvcRemote | None:
        """Return the workspace's default remote, or None if it has none that can be read in this way."""
        config = Config(str(workspace / ".dvc"))
        remote = config["remote"].get(config["core"].get("remote"), {})
        if not remote.get("url", "").startswith("s3://") or remote.get("version_aware") or remote.get("worktree"):
            return None
        service = S3Service(remote.get("endpointurl"), remote.get("profile"), remote.get("region"))
        return cls(S3Path.parse(remote["url"], service))

    def __str__(self) -> str:
        return str(self.root)

    def require_access(self) -> None:
        """Raise a `UserError` at once if the remote cannot be listed."""
        self.root.require_access()

    def has(self, md5: str) -> bool:
        """Return whether the file or folder with this hash has been pushed. DVC pushes a folder's listing last."""
        return self._object(md5).exists()

    @s3_request
    def list_files(self, folder_hash: str) -> dict[str, str] | None:
        """Return the MD5 of each file by its path in the folder, or None if the folder has not been pushed in full."""
        if not self.has(folder_hash):
            return None
        tree = Tree.load(self._database, HashInfo("md5", folder_hash))
        return {"/".join(parts): file_hash.value for parts, _, file_hash in tree}

    def pull(self, files: Mapping[str, str], folder: Path) -> None:
        """Download files into `folder` and verify them. `files` gives the MD5 of each by its path in that folder."""

        def pull_one(name: str) -> None:
            if not self.has(files[name]):
                raise UserError(f"{name} is not in {self}. Run `dvc push`.")
            with atomic_write(folder / name) as draft:
                self._object(files[name]).download(draft)

        map_in_threads(pull_one, files)

    @property
    def _database(self) -> HashFileDB:
        fs = S3FileSystem(fs=self.root.service.fs)  # on our connection, for its timeouts and credentials
        return Remote("default", f"{self.root.bucket}/{self.root.key}", fs).odb

    def _object(self, md5: str) -> S3Path:
        return replace(S3Path.parse(self._database.oid_to_path(md5), self.root.service), md5=md5)

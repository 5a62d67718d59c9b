"""The frames that were deleted in CVAT. Its XML does not list them, but a task's backup and metadata do."""

from pathlib import Path

from pydantic import AliasChoices, AliasPath, BaseModel, Field, NonNegativeInt

from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, read_text


class DeletedFrames(BaseModel):
    """A backup's task.json, or the API's data/meta of a task or job. Frames are counted by their place in the task."""

    name: str | None = None  # of the task, which only a backup gives
    frames: list[NonNegativeInt] = Field(
        [], validation_alias=AliasChoices("deleted_frames", AliasPath("data", "deleted_frames"))
    )


def read_deleted_frames(files: LabelFiles) -> dict[Path, DeletedFrames]:
    """From each JSON file among the labels that lists some."""
    found = {}
    for path in files.relative:
        is_json = path != files.source and path.suffix.lower() == ".json" and path.stat().st_size
        if is_json and '"deleted_frames"' in (text := read_text(path)):
            found[path] = parse_json(text, DeletedFrames, path, "a CVAT task's backup or metadata")
    return {path: one for path, one in found.items() if one.frames}

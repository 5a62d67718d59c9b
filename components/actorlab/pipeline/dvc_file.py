"""Writing the stages' declarations into dvc.yaml, and keeping whatever the user has added to it."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap

from actorlab.config.settings import Settings
from actorlab.core.errors import UserError
from actorlab.pipeline.stage import RECORD, Stage
from actorlab.pipeline.stages import STAGES, get_stage
from actorlab.runtime.layout import CODE_LINK, DATA, VERSION_FILE

SYNC_STAGE, SYNC_COMMAND = "actorlab-sync", "actorlab sync"
# Any file of the package would do. It is missing wherever the link is, as in a clone, and DVC then runs `sync`.
LINK_MARKER = f"{CODE_LINK}/py.typed"
HEADER = """\
# actorlab writes its own stages, with the files that params.yaml names. It keeps the stages and deps that you add.
# If DVC misses a file that params.yaml no longer names, run `actorlab sync`.
stages: {}
"""


def render_dvc_file(existing: str | None, settings: Settings | None, root: Path) -> str:
    """Return the text of dvc.yaml for these settings. It is `existing` itself, if that needs no change.

    With no settings, as when params.yaml has a mistake, the dependencies that came from earlier settings stay.
    """
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 120
    yaml.indent(mapping=2, sequence=4, offset=2)
    try:
        document = yaml.load(existing or HEADER)
    except YAMLError as error:
        raise UserError(f"{root / 'dvc.yaml'} is not valid YAML: {error}") from error
    if existing is None:
        document["stages"] = CommentedMap()
    entries, has_changed = document["stages"], False
    if SYNC_STAGE not in entries:
        marker = {LINK_MARKER: {"cache": False, "persist": True}}
        entries.insert(0, SYNC_STAGE, {"cmd": SYNC_COMMAND, "outs": [marker]})
        has_changed = True
    for stage in map(get_stage, STAGES):
        has_changed |= _update(entries.setdefault(stage.name, CommentedMap(cmd=stage.command)), stage, settings, root)
    if existing and not has_changed:
        return existing
    yaml.dump(document, text := io.StringIO())
    return text.getvalue()


def fixed_deps(stage: Stage) -> list[str]:
    """Return the dependencies that a stage has with any settings: earlier results or the data, and its code."""
    earlier = [path for name in (*stage.after, *stage.after_if) for path in _read_by_later_stages(get_stage(name))]
    return [*(earlier or [DATA, LINK_MARKER]), *(f"{CODE_LINK}/{path}" for path in stage.sources)]


def named_deps(stage: Stage, settings: Settings, root: Path) -> list[str]:
    """Return the dependencies that a stage has because of what the settings name."""
    paths = [path for path in stage.named_inputs(settings, root).values() if path]
    paths += [root / DATA / name for name in sorted(set(stage.extra_datasets(settings)))]
    # A dependency on one of the pipeline's own outputs could make a circle.
    outputs = [root / output for name in STAGES if (output := get_stage(name).output)]
    return [_as_dep(path, root) for path in paths if not any(map(path.is_relative_to, outputs))]


def _as_dep(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _update(entry: Any, stage: Stage, settings: Settings | None, root: Path) -> bool:
    """Bring a stage's entry up to date, and return whether it had to be changed.

    The entry's `meta` notes what came from the settings, so that it can be told from what the user has added.
    """
    meta = dict(entry.get("meta") or {})
    named, was_following = list(meta.get("named", ())), meta.get("follows_alias", False)
    own_deps = [dep for dep in entry.get("deps", ()) if dep not in named and not _is_generated(dep)]
    follows_alias = was_following
    if settings:
        # A file that is still named stays even if it is missing, as it is in a clone before `dvc pull`.
        addresses = {_as_dep(root / Path(one).expanduser(), root) for one in stage.files(settings, root) if one}
        named = sorted({*named_deps(stage, settings, root), *addresses.intersection(named)})
        # DVC cannot look into the registry, so it must always ask the stage whether an alias has moved.
        follows_alias = None in stage.named_inputs(settings, root).values()
    meta |= {"named": [dep for dep in named if dep not in own_deps], "follows_alias": follows_alias}
    wanted = {
        "deps": list(dict.fromkeys([*fixed_deps(stage), *named, *own_deps])),
        "params": _joined(stage.sections, entry.get("params", ())),
        **{kind: _joined(paths, entry.get(kind, ())) for kind, paths in _outputs(stage).items()},
        "always_changed": follows_alias or (entry.get("always_changed") and not was_following),
        "meta": {key: value for key, value in meta.items() if value or key not in ("named", "follows_alias")},
    }
    changes = {key: value for key, value in wanted.items() if (entry.get(key) or None) != (value or None)}
    for key, value in changes.items():
        if value:
            entry[key] = value
        else:
            del entry[key]
    return bool(changes)


def _outputs(stage: Stage) -> dict[str, list[Any]]:
    return dict(stage.dvc_outputs or {"outs": [stage.output]})


def _read_by_later_stages(stage: Stage) -> list[str]:
    """Return the stage's folder or, if DVC tracks the files in that one by one, its record and its metrics."""
    outputs = _outputs(stage)
    if stage.output and stage.output in map(_path_of, outputs["outs"]):
        return [stage.output]
    return [f"{stage.output}/{RECORD}", *outputs.get("metrics", ())]


def _joined(ours: Any, present: Any) -> list[Any]:
    """Return the present entries, with any options that the user gave them, and those of ours that they lack."""
    return [*present, *(entry for entry in ours if _path_of(entry) not in map(_path_of, present))]


def _path_of(entry: Any) -> str:
    return entry if isinstance(entry, str) else next(iter(entry))


def _is_generated(dep: str) -> bool:
    """Tell whether this release or an earlier one wrote a dependency."""
    results = [path for name in STAGES if get_stage(name).output for path in _read_by_later_stages(get_stage(name))]
    return dep in (DATA, VERSION_FILE, *results) or dep.startswith(f"{CODE_LINK}/")

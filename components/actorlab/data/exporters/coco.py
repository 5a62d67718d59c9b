"""Exports a dataset as COCO's instances, with an image for each keyframe."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from actorlab.data.dataset import Dataset
from actorlab.data.gaps import DatasetGaps
from actorlab.data.profile import left_out_notes
from actorlab.data.tables import BOX, from_multi_hot, keyframe_indices
from actorlab.video.media import Media
from actorlab.video.store import StoredVideo

PERSON_ID = 1

log = logging.getLogger(__name__)


def write(dataset: Dataset, out: Path, name: str, folder: Path, stored: Callable[[Media], StoredVideo]) -> None:
    """Write `name`.json and the images into `out`. A keyframe that falls in a gap of its video is left out.

    `folder` is the dataset's folder, and `stored` opens a video in the clip store.
    """
    videos = {video: stored(media) for video, media in dataset.media(folder).items() if not media.is_still}
    gaps = DatasetGaps.from_dataset(dataset, {video: source.timeline for video, source in videos.items()})
    for note in left_out_notes(gaps.reasons()):
        log.warning(note)
    dataset = (usable := gaps.dataset_without_gaps()).at_keyframes(usable.keyframes)
    images = [{"id": number, **image} for number, image in enumerate(_write_images(dataset, out, folder, videos), 1)]
    labelled = from_multi_hot(dataset.labelled_matrix(dataset.keyframes), dataset.classes).tolist()
    images = [image | {"labelled": list(names)} for image, names in zip(images, labelled, strict=True)]
    regions = pd.concat([dataset.boxes.assign(iscrowd=0), dataset.ignored.assign(iscrowd=1)], ignore_index=True)
    annotations: list[dict[str, object]] = []
    for row, keyframe in zip(regions.to_dict("records"), keyframe_indices(dataset.keyframes, regions), strict=True):
        image = images[keyframe]
        x1, y1, x2, y2 = (np.array([row[corner] for corner in BOX]) * ([image["width"], image["height"]] * 2)).tolist()
        annotations.append(
            {
                "id": len(annotations) + 1,
                "image_id": image["id"],
                "category_id": PERSON_ID,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": row["iscrowd"],
                **({} if pd.isna(row["track"]) else {"track_id": int(row["track"])}),
                **({"actions": list(row["actions"])} if pd.api.types.is_list_like(row["actions"]) else {}),
            }
        )
    categories = [{"id": PERSON_ID, "name": "person"}]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (out / f"{name}.json").write_text(json.dumps(content | {"actions": dataset.classes}))


def _write_images(dataset: Dataset, out: Path, folder: Path, videos: Mapping[str, StoredVideo]) -> Iterator[dict]:
    """Write each keyframe's image and yield its entry. It is named after its video's path, which stays inside `out`."""
    media, sizes = dataset.media(folder), dataset.videos.set_index("video")[["width", "height"]]
    for video, seconds in dataset.keyframes.groupby("video", sort=False).seconds:
        path = media[video].path.relative_to(folder)
        (out / "images" / path).parent.mkdir(parents=True, exist_ok=True)
        if media[video].is_still:
            shutil.copyfile(media[video].path, out / "images" / path)
            yield {"file_name": path.as_posix(), **sizes.loc[video].to_dict(), "video": video, "seconds": 0.0}
            continue
        source = videos[video]
        for time, picture in zip(seconds, source.rgb_frames(seconds), strict=True):
            file_name = f"{path.as_posix()}_{round(time * 1e6):012}.jpg"
            Image.fromarray(picture).save(out / "images" / file_name, quality=95)
            yield {
                "file_name": file_name,
                "width": source.width,
                "height": source.height,
                "video": video,
                "seconds": time,
            }

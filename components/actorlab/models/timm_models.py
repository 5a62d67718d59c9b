"""Any timm model as a source of feature maps, for pictures of any size."""

from contextlib import suppress
from typing import Any

import timm

from actorlab.core.errors import UserError

# How timm's transformers are told to take pictures of any size: the ViT family's way, and Swin's.
ANY_SIZE: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


def feature_model(name: str, **options: Any) -> Any:
    if not timm.is_model(name):
        raise UserError(f"{name} is not one of timm's models; timm.list_models() has them.")
    try:
        fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        for any_size in ANY_SIZE if fixed_size else ():
            with suppress(TypeError):  # the option is another family's
                return timm.create_model(name, features_only=True, **options, **any_size)
        return timm.create_model(name, features_only=True, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot get the backbone {name}: {error}") from error

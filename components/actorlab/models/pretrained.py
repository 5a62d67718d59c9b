"""Loading from transformers, by a name on the Hugging Face hub or by a folder."""

from contextlib import suppress
from typing import Any

from actorlab.core.errors import UserError


def import_transformers() -> Any:
    import transformers  # here, because it takes seconds and most flows do not need it

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def from_pretrained(kind: Any, source: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {source}: {error}\nIf it is https://huggingface.co/{source}, you can also save its files "
            "in a folder under data/external/, and name that folder."
        ) from error


def from_pretrained_strict(kind: Any, source: str, **options: Any) -> Any:
    """transformers only warns of missing weights, and makes them random. We never use a pooler."""
    model, report = from_pretrained(kind, source, output_loading_info=True, **options)
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise UserError(f"{source} lacks weights, such as {min(missing)}.")
    return model


# JOINED: Any timm model as a source of feature maps, for pictures of any size.

# How timm's transformers are told to take pictures of any size: the ViT family's way, and Swin's.
ANY_SIZE: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


def timm_feature_model(name: str, **options: Any) -> Any:
    import timm  # here, because it takes two seconds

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

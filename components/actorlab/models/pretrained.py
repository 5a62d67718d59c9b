"""Loading pretrained models from transformers and timm, which are both imported only when they are needed."""

from contextlib import suppress
from typing import Any

from actorlab.core.errors import UserError

# The options that let timm's transformers take images of any size: those of the ViT family, and those of Swin.
ANY_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


def import_transformers() -> Any:
    """Import transformers, with its progress bars and warnings turned off."""
    import transformers  # here, because it takes seconds and most commands do not need it

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def from_pretrained(kind: Any, source: str, **options: Any) -> Any:
    """Call `kind.from_pretrained` on a Hugging Face hub name or a folder, without running remote code."""
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {source}: {error}\nIf it is https://huggingface.co/{source}, you can also save its files "
            "in a folder under data/external/, and name that folder."
        ) from error


def from_pretrained_strict(kind: Any, source: str, **options: Any) -> Any:
    """Load a transformers model, and refuse a checkpoint that lacks some of its weights.

    transformers itself only warns, and makes those weights random. The pooler may be missing, since it is never used.
    """
    model, report = from_pretrained(kind, source, output_loading_info=True, **options)
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise UserError(f"{source} lacks weights that its model needs, such as {min(missing)}.")
    return model


def timm_feature_model(name: str, **options: Any) -> Any:
    """Create a timm model that returns feature maps, and that takes images of any size."""
    import timm  # here, because it takes two seconds

    if not timm.is_model(name):
        raise UserError(f"{name} is not one of timm's models. timm.list_models() lists them.")
    try:
        fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        for any_size in ANY_SIZE_OPTIONS if fixed_size else ():
            with suppress(TypeError):  # the options belong to another family
                return timm.create_model(name, features_only=True, **options, **any_size)
        return timm.create_model(name, features_only=True, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot get the backbone {name}: {error}") from error

"""Loading from transformers, by a name on the Hugging Face hub or by a folder."""

from typing import Any

from actorlab.core.errors import UserError


def quiet_transformers() -> Any:
    import transformers  # here, because it takes seconds and most flows do not need it

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def from_hub(kind: Any, source: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load {source}: {error}\nIf it is https://huggingface.co/{source}, you can also save its files "
            "in a folder under data/external/, and name that folder."
        ) from error


def load_whole(kind: Any, source: str, **options: Any) -> Any:
    """transformers only warns of missing weights, and makes them random. We never use a pooler."""
    model, report = from_hub(kind, source, output_loading_info=True, **options)
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise UserError(f"{source} lacks weights, such as {min(missing)}.")
    return model

"""What a custom backbone is written against."""

from actorlab.models.action.backbones.base import Backbone

__all__ = ["Backbone"]

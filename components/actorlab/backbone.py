"""What a custom backbone is written against."""

from actorlab.models.action.backbones.contract import Backbone

__all__ = ["Backbone"]

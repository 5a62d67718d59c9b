"""What a custom backbone is written against."""

from actorlab.components.action.backbones.contract import Backbone

__all__ = ["Backbone"]

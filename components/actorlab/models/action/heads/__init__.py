"""The parts of an action network that follow the backbone: context, interaction and the losses."""

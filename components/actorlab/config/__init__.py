"""The settings tree, the recipes that start a `params.yaml`, and the generator of the settings page."""

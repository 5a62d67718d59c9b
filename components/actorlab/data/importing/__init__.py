"""The steps of `actorlab import` that all formats share.

An importer in `actorlab.data.importers` opens its videos through a `VideoIndex` and returns `ParsedLabels`, with the
help of `roles`, `frames` and `joining`. `labels.to_dataset` converts these to seconds and fractions. `add.add_labels`
then checks them, chooses the keyframes, merges them into any existing dataset, and writes the result.
"""

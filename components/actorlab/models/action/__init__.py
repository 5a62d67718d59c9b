"""Action models, which say what each person is doing: Context-Aware RCNN, LFB and AIA.

Training goes from `train_set` (boxes and labels) through `task` (sampling) and `batches` (pixels) to `network`, which
joins one of the `backbones` to the `heads`, and ends in `heads.losses`. `model` loads and runs a trained model.
"""

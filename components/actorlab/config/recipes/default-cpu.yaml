# A start for your own data without a GPU: a small head on frozen DINOv2.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

detector:
  members: {}

propose:
  boxes: detector
  every: 1
  members:
    detr: {model: facebook/detr-resnet-50}

clip:
  frames: 4
  stride: 8
  size: 168
  expand: 1.75
  flip: true
  flip_swaps: []

action:
  backbone:
    kind: frames
    name: facebook/dinov2-base
    frozen_stages: all
  centre: true
  temporal: motion
  standardise: true
  scene: none
  dropout: 0.5

train:
  every: 1  # each keyframe's features are computed once; raise this if every frame is labelled
  views: 1
  steps: 600
  batch: 64
  lr: 0.001
  weight_decay: 10  # a thousand boxes would otherwise be learnt by heart
  warmup_steps: 30
  validate_every: 200

rescore: {}

evaluate:
  protocol: ava-uncapped

# DINOv2's patches are 14 pixels wide. Computing its features is most of a trial, so stopping early would save nothing.
sweep:
  space:
    clip.expand: [1.0, 1.5, 2.0, 2.5]
    clip.size: [112, 168, 224]
  first_look: 1

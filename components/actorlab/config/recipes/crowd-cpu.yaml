# Two small detectors for one fixed camera, on two CPU cores. Actions are as in `default-cpu`.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

detector:
  members:
    plain: {pictures: {flip: false}}
    mirrored: {}
  backbone_lr: 0.1
  network:
    backbone: resnet50.a1_in1k
    frozen_stride: 8
    strides: [8, 16]
    channels: 64
    anchor_sizes: [32, 45, 64, 100]
    anchor_ratios: [2.5]
    proposals: 100
    sampled_proposals: 48
    hidden: 256
    stages: 2
  pictures:
    short_sides: [352, 416, 480, 576, 672, 800, 960]
    window: 256
    test_short_side: 384
  train:
    steps: 2100
    batch: 3
    lr: 0.0006
    warmup_steps: 50
    validate_every: 300

propose:
  boxes: detector
  every: 1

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

# Two small detectors for one fixed camera, on two CPU cores. Actions are as in `default`.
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
  frames: 8
  stride: 4
  size: 224
  expand: 2
  flip: false

action:
  backbone:
    kind: joined
    members:
      xclip: {kind: xclip, name: microsoft/xclip-base-patch32}
      siglip: {kind: siglip, name: google/siglip2-base-patch16-224, frames: 1}
    frozen_stages: all
  zero_shot: true
  phrases: {}  # such as `wave: [waving, waving a hand]`, where a class's name does not say what it looks like
  moments: true
  temporal: motion
  standardise: true
  scene: none
  dropout: 0.5

train:
  every: 1  # each keyframe's features are computed once; raise this if every frame is labelled
  views: 0
  epochs: 10
  steps: 10000
  batch: 64
  lr: 0.0003
  weight_decay: 30  # a thousand boxes would otherwise be learnt by heart
  warmup_steps: 500
  validate_every: 500

rescore: {}

evaluate:
  protocol: ava-uncapped

# Computing features is most of a trial, so stopping early would save nothing.
sweep:
  space:
    clip.expand: [1.0, 1.5, 2.0, 2.5]
    clip.size: [160, 224]
  first_look: 1

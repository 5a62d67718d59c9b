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
    micro_batch: 3
    lr: 0.0006
    warmup_steps: 50
    validate_every: 300

propose:
  boxes: detector
  every: 1

clip:
  frames: 16
  stride: 4
  size: 224
  test_size: 256
  expand: 1.5
  flip: true
  flip_swaps: []

action:
  backbone:
    name: resnet50.a1_in1k
    dilate: true
  scene: concat
  dropout: 0.3
  backbone_lr: 0.03

train:
  steps: 10000
  batch: 16
  micro_batch: 4
  lr: 0.002
  max_grad_norm: 1
  warmup_steps: 500

rescore: {}

evaluate:
  protocol: ava-uncapped

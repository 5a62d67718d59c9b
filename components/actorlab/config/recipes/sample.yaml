# For the generated sample: two tiny detectors and a tiny action model, trained from nothing on a CPU.
seed: 0
name: action

data:
  validation: 0.2

store:
  quantizer: 2

detector:
  members:
    near: {}
    far: {pictures: {short_sides: [96, 120], test_short_side: 108}}
  backbone_lr: 1
  network:
    backbone: test_resnet
    pretrained: false
    strides: [4]
    channels: 24
    anchor_sizes: [17]
    anchor_ratios: [2]
    proposals: 60
    sampled_proposals: 64
    pool_size: 5
    hidden: 128
    stages: 2
  pictures:
    short_sides: [120, 144]
    test_short_side: 132
  train:
    steps: 600
    batch: 2
    lr: 0.003
    warmup_steps: 30
    validate_every: 300
    precision: fp32

propose:
  boxes: detector

clip:
  frames: 4
  stride: 1
  fps: 10
  size: 32
  expand: 1.5
  scene_zoom: 1.1
  flip_swaps: [[walk left, walk right]]

action:
  backbone:
    name: test_resnet
    pretrained: false
    temporal_kernels: [3, 3, 3, 1, 1]
  dropout: 0
  backbone_lr: 1

train:
  steps: 1000
  batch: 6
  batch_of: clips
  lr: 0.003
  max_grad_norm: 1
  warmup_steps: 50
  validate_every: 250
  checkpoint_every: 250
  precision: fp32

rescore: {}

evaluate:
  protocol: ava-uncapped

sweep:
  space:
    clip.expand: [1.0, 1.5]
    clip.size: [16, 32]

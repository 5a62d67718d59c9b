# JHMDB on two CPU cores: the top of an ImageNet ResNet-50, on short clips of small crops.
seed: 0
name: action

data:
  validation: 0.2

store:
  quantizer: 21

# JHMDB labels one person a clip, so it can neither train a detector of everyone nor choose its threshold.
detector:
  members: {}

propose:
  boxes: detector
  every: 10
  members:
    detr: {model: facebook/detr-resnet-50, short_side: 320}
  threshold: 0.8
  max_people: 4

clip:
  frames: 4
  stride: 8
  size: 160
  expand: 1.5

action:
  backbone:
    name: resnet50.a1_in1k
    temporal_kernels: [1, 1, 1, 3, 3]
    halve_time: false
    frozen_stages: 3
  scene: false
  dropout: 0.5
  backbone_lr: 0.015

train:
  steps: 300
  batch: 16
  micro_batch: 8
  lr: 0.005
  max_grad_norm: 1
  warmup_steps: 30
  validate_every: 100
  validation_keyframes: 400
  checkpoint_every: 100
  precision: fp32

evaluate:
  protocol: jhmdb

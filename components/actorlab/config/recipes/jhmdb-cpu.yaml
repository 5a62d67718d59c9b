# JHMDB on two CPU cores: a small head on frozen DINOv2, trained on true and detected boxes.
seed: 0
name: action

data:
  validation: 0.2

store:
  quantizer: 2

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
  size: 168
  expand: 1.75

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
  every: 16
  detected: 0.8
  views: 1
  steps: 600
  batch: 64
  lr: 0.001
  weight_decay: 10  # a thousand boxes would otherwise be learnt by heart
  warmup_steps: 30
  validation_keyframes: 120

rescore: {}

evaluate:
  protocol: jhmdb

# DINOv2's patches are 14 pixels wide. Computing its features is most of a trial, so stopping early would save nothing.
sweep:
  space:
    clip.expand: [1.0, 1.5, 2.0, 2.5]
    clip.size: [112, 168, 224]
  first_look: 1

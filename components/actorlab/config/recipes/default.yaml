# For tens to hundreds of labelled clips, with or without a GPU: a small head on frozen X-CLIP and SigLIP 2.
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

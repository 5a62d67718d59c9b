# JHMDB on two CPU cores: the default recipe, with phrases for its classes, on a sample of its frames.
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
  every: 16
  members:
    detr: {model: facebook/detr-resnet-50, short_side: 320}
  threshold: 0.8
  max_people: 4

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
  phrases:
    brush_hair: brushing hair
    catch: catching a ball
    clap: clapping
    climb_stairs: climbing stairs
    golf: playing golf
    jump: jumping
    kick_ball: kicking a ball
    pick: picking something up
    pour: pouring
    pullup: doing pull ups
    push: pushing
    run: running
    shoot_ball: shooting a basketball
    shoot_bow: shooting a bow
    shoot_gun: shooting a gun
    sit: sitting down
    stand: standing up
    swing_baseball: swinging a baseball bat
    throw: throwing
    walk: walking
    wave: waving
  moments: true
  temporal: motion
  standardise: true
  scene: none
  dropout: 0.5

train:
  every: 16
  detected: 0.8
  views: 0
  epochs: 10
  steps: 10000
  batch: 64
  lr: 0.0003
  weight_decay: 30  # a thousand boxes would otherwise be learnt by heart
  warmup_steps: 500
  validate_every: 500
  validation_keyframes: 120

rescore: {}

evaluate:
  protocol: jhmdb

# Computing features is most of a trial, so stopping early would save nothing.
sweep:
  space:
    clip.expand: [1.0, 1.5, 2.0, 2.5]
    clip.size: [160, 224]
  first_look: 1

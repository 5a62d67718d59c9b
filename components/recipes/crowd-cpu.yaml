# Two small detectors for a fixed camera with people about 80 pixels tall, on two CPU cores.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

detector:
  members: {a: {}, b: {}}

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
  scene: true
  dropout: 0.3
  backbone_lr: 0.03

train:
  steps: 10000
  batch: 16
  micro_batch: 4
  lr: 0.002
  max_grad_norm: 1
  warmup_steps: 500

evaluate:
  protocol: ava-uncapped

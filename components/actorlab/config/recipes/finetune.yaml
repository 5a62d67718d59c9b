# For thousands of labelled clips, on one or more GPUs: Context-Aware RCNN's clips, on an ImageNet ResNet-50.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

# If everyone on your keyframes is labelled, train a member to fuse with DETR: `members: {own: {start_from: coco}}`.
detector:
  members: {}

propose:
  boxes: detector
  every: 1
  members:
    detr: {model: facebook/detr-resnet-50}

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
  lr: 0.002
  max_grad_norm: 1
  warmup_steps: 500

rescore: {}

evaluate:
  protocol: ava-uncapped

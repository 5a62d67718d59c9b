# CrowdDet's ResNet-50 on CrowdHuman, for GPUs. Actions are as in `finetune`.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

detector:
  members:
    resnet50: {}
  start_from: null  # or CrowdDet's released rcnn_emd_refine.pth
  backbone_lr: 1
  network:
    backbone: resnet50.tv_in1k
    stages: 1
    instances: 2
    refine: true
    set_nms: true
    kd: 0
    crowddet_geometry: true
  pictures:
    short_sides: [800]
  train:
    steps: 28125  # 30 passes over 15,000 pictures
    batch: 16
    optimizer: sgd
    lr: 0.02
    weight_decay: 0.0001
    max_grad_norm: 0
    schedule: steps
    drop_at: [22500, 25312]
    warmup_steps: 800
    validate_every: 2000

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
  lr: 0.002
  max_grad_norm: 1
  warmup_steps: 500

rescore: {}

evaluate:
  protocol: ava-uncapped

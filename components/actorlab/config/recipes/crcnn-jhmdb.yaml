# Context-Aware RCNN on one of JHMDB's three splits, for GPUs.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

# The paper's Faster R-CNN. Trained on JHMDB, it finds the actor and overlooks bystanders.
detector:
  members:
    actor: {start_from: coco}
  network: {stages: 1, instances: 1, refine: false, set_nms: false, kd: 0}

propose:
  boxes: detector

clip:
  frames: 16
  stride: 4
  size: 224
  test_size: 256
  expand: 1.5
  scene_zoom: 1.43

action:
  start_from: https://dl.fbaipublicfiles.com/video-long-term-feature-banks/r50_k400_pretrained.pkl
  backbone: {kind: i3d, depth: 50, non_local: true, dilate: true}
  actor: crop
  scene: concat
  dropout: 0.5
  backbone_lr: 1

train:
  steps: 140000
  batch: 16
  batch_of: boxes
  lr: 0.001
  weight_decay: 0.0000001
  optimizer: sgd
  schedule: steps
  drop_at: [100000, 120000]
  warmup_steps: 2000
  warmup_from: 0.25
  validate_every: 10000

rescore: {}

evaluate:
  protocol: jhmdb

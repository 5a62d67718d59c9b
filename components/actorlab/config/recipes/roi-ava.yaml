# The RoI baseline that Context-Aware RCNN is compared with, on AVA, for GPUs. Import all 80 classes.
seed: 0
name: action

data:
  validation: 0.15

store:
  max_short_side: null

detector:
  members: {}

propose:
  boxes: imported  # FAIR's, from `actorlab import ava ... --proposals`
  threshold: 0.85

clip:
  frames: 32
  stride: 2
  size: [256, 272, 288, 304, 320]
  test_size: 256
  expand: 1

action:
  start_from: https://dl.fbaipublicfiles.com/video-long-term-feature-banks/r50_k400_pretrained.pkl
  backbone: {kind: i3d, depth: 50, non_local: true, dilate: true}
  actor: roi
  roi_aligned: false
  scene: none
  dropout: 0.3
  backbone_lr: 1

train:
  steps: 140000
  batch: 16
  batch_of: clips
  detected: 0.9
  lr: 0.04
  weight_decay: 0.000001
  optimizer: sgd
  schedule: steps
  drop_at: [100000, 120000]
  warmup_steps: 2000
  warmup_from: 0.25
  validate_every: 10000

rescore: {}

evaluate:
  protocol: ava
  classes: data/external/ava_action_list_v2.2_for_activitynet_2019.pbtxt  # 60 of the 80 that it trains on

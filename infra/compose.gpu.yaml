# Gives Ray the host's GPUs. Apart from compose.yaml, since Docker refuses this on a host that has none.
services:
  ray:
    gpus: all

"""The benchmarks, which `make bench NAME=...` runs. A peer is the other program that a benchmark compares with."""

import os
import sys

# Only the benchmark `gpu` uses the GPU. The others compare two programs on the same cores.
if not any(argument.endswith("benchmarks.gpu") for argument in sys.orig_argv):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import actorlab  # noqa: F401  (before torch, as in every flow: it chooses how torch allocates)

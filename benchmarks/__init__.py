import os
import sys

# Only `gpu` is about the GPU. The other rows compare two sides on the same cores.
if not any(argument.endswith("benchmarks.gpu") for argument in sys.orig_argv):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import actorlab  # noqa: F401  (before torch, as in every flow: it chooses how torch allocates)

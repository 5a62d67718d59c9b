"""What the flows are made of."""

import os

# Large tensors get huge pages: on a CPU, faulting in small ones slows each layer. torch reads this when it starts.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

"""What no paper describes: environments, flags, logging, checkpoints, evaluation and processes.

Scripts import this package before torch and NumPy, which read these settings once, as they load.
"""

import os

# By default an idle OpenMP thread spins for milliseconds, on a core that the emulators or another run need.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# NumPy does no heavy work here, and would start a thread for each core of the host, whatever the job's quota.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

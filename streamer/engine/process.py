"""Process-wide settings that make the pipeline faster. Commands apply them; the Python API leaves its host alone."""

import atexit
import gc
import sys

from threadpoolctl import threadpool_limits


def tune_process() -> None:
    """Call it once the models are loaded."""
    # Kafka, SQLite and FAISS give up the GIL at every call, and would wait 5 ms each time to have it back.
    sys.setswitchinterval(0.0005)
    # Our matrices are small: BLAS threads would only spin on the cores that the models need.
    threadpool_limits(1, user_api="blas")
    # A full collection would otherwise walk all of torch's objects, and hold every thread for most of a second.
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules report their objects as leaks

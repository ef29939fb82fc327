"""Process-wide settings that make the pipeline faster. Commands apply them; the Python API leaves its host alone."""

import atexit
import gc
import sys

from threadpoolctl import threadpool_limits


def tune_process() -> None:
    """Tune thread switching, BLAS and the garbage collector. Call it once the models are loaded."""
    # Kafka, SQLite and FAISS release the GIL at every call. By default each would then wait up to 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    # Our matrices are small: BLAS threads would only spin on the cores that the models need.
    threadpool_limits(1, user_api="blas")
    # A full collection would otherwise walk all of torch's objects, and hold every thread for most of a second.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise extension modules report their frozen objects as leaks at exit.

import os
import time

# Seconds. It only stops a hang, and leaves room for a crowded machine: no test measures speed.
PATIENCE = int(os.environ.get("TEST_PATIENCE_SECONDS", 200))


def until(condition, seconds=PATIENCE, what=None):
    """The first truthy result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what or condition.__code__}")
        time.sleep(0.1)
    return result

import os
import time

# Seconds. It only stops a hang, and leaves room for a crowded machine: no test measures speed.
PATIENCE = int(os.environ.get("TEST_PATIENCE_SECONDS", 200))


def until(condition, seconds=PATIENCE, what=None):
    """The first truthy result."""
    deadline, pause = time.monotonic() + seconds, 0.05
    # A look at a worker's metrics takes CPU from what is awaited. Only benchmarks need to see the very moment.
    longest_pause = 0.4 if "PYTEST_CURRENT_TEST" in os.environ else 0.1
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what or condition.__code__}")
        time.sleep(pause := min(1.2 * pause, longest_pause))
    return result

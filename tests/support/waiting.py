import time


def until(condition, seconds=90, what=None):
    """The first truthy result. The limit only stops a hang: no test measures speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what or condition.__code__}")
        time.sleep(0.1)
    return result

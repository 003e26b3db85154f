import time


def wait_for(condition, timeout=60, message=None, interval=0.02):
    """Return the first truthy value of `condition()`. `message` is text, or returns it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            wanted = message() if callable(message) else message or "the condition"
            raise AssertionError(f"waited {timeout:g} s for {wanted}; last saw {value!r}")
        time.sleep(interval)
        interval = max(interval, min(interval * 1.2, 0.2))
    return value

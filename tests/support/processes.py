import psutil

from tests.support.waiting import wait_for


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def wait_until_gone(processes):
    wait_for(lambda: not _alive(processes), message=lambda: f"the end of {_alive(processes)}")


def _alive(processes):
    return [process for process in processes if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

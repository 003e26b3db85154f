"""Imports the product once, and then forks a real process for each request: see forks.py."""

import gc
import os
import runpy
import signal
import socket
import sys
from importlib import import_module
from multiprocessing.connection import Connection

# None of these reads a setting or starts a thread when it is imported.
PRELOADED = (
    "celery.app.amqp",
    "celery.app.control",
    "celery.app.events",
    "celery.app.log",
    "celery.apps.beat",
    "celery.apps.worker",
    "celery.bin.celery",
    "celery.worker.consumer",
    "outbox.celery.application",
    "outbox.celery.node",
    "outbox.endpoints.webhook.sender",
    "outbox.web.server",
)


def preload():
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    fill_caches()
    gc.freeze()
    gc.enable()


def fill_caches():
    from outbox.endpoints.webhook.tls import default_context
    from outbox.security import SecretBox
    from outbox.settings import Settings
    from outbox.web.dashboard.rendering import compile_templates
    from tests.support.dispatching import SECRET_KEY

    compile_templates()
    default_context(None)
    SecretBox.from_settings(Settings(secret_key=SECRET_KEY))


def serve(requests):
    """Return only in a new process, with its request and its log. End when the tests do."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if os.fork() == 0:
            requests.close()
            link, log = descriptors
            return fork_and_report(Connection(link)), log
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(link):
    """Only a parent learns a process's exit code, so one stays behind to pass it on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request = link.recv()
    if pid := os.fork():
        try:
            link.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    link.send(os.getpid())
    link.close()
    return request


def run(request, log):
    """Do what `python ARGUMENTS` would, where the arguments are a script's or `-m` a module's."""
    arguments, env, cwd = request
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1] = env["PYTHONPATH"].split(os.pathsep)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    preload()
    run(*serve(socket.socket(fileno=int(sys.argv[1]))))

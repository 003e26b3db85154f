"""RabbitMQ on loopback, with a port mapper of its own."""

import os
import secrets

from outbox.local.binaries import Program, locate
from outbox.local.ports import free_port, is_listening
from outbox.local.process import Process

RABBITMQ_SERVER = Program("rabbitmq-server", "rabbitmq-server", ">=4")


class RabbitMQ(Process):
    """After `stop()` or `kill()`, `start()` brings it back on the same port and data."""

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        program = locate(RABBITMQ_SERVER)
        # Distributions wrap the real script in one that moves to the system's folders and user.
        unwrapped = program.resolve().with_name("rabbitmq-server")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{self.port}\n")
        (folder / "plugins").write_text("[].\n")
        self._mapper_port = free_port()
        erlang_flags = (
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
            f"-setcookie {secrets.token_hex(16)} +S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none"
        )
        env = {
            "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._mapper_port),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "no-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": erlang_flags,
        }
        self._mapper = Process("epmd", ["epmd"], log_path=folder / "epmd.log", env=env)
        super().__init__(
            "rabbitmq", [unwrapped], log_path=folder / "rabbitmq.log", env=env, cwd=folder
        )

    def launch(self, log):
        # Left to itself, Erlang would start one as a daemon that nobody stops.
        self._mapper.start()
        self._mapper.wait_until(lambda: is_listening(self._mapper_port), "listen")
        return super().launch(log)

    def is_ready(self):
        return "Server startup complete" in self.log

    def kill(self):
        super().kill()
        self._mapper.kill()

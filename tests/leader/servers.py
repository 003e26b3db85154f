"""The servers of the SQL, etcd and Kubernetes backends, each on loopback in a folder of its own."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outbox.local.binaries import Program, fetch
from outbox.local.ports import LOOPBACK, free_port
from outbox.local.process import Process
from tests.support.waiting import wait_for

ETCD = Program("etcd", "etcd", ">=3.4")
KUBE_APISERVER = Program("kube-apiserver", "kubernetes-server", ">=1.30")
KUBECTL = Program("kubectl", "kubernetes-client", ">=1.30")
MYSQLD = Program("mysqld", "mysql-server", ">=8.4")
POSTGRES = Program("postgres", "postgresql", ">=15")

# PostgreSQL and PgBouncer refuse to run as root, so root runs them under another user id.
NOT_AS_ROOT = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []


def system_program(name, package):
    """Find a program that conda-forge does not have."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"{name} is not installed: apt-get install {package}")


class Server(Process):
    ready = ""

    def is_ready(self):
        return self.ready in self.log


class Postgres(Server):
    ready = "ready to accept connections"

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"postgresql+psycopg://postgres@{LOOPBACK}:{self.port}/postgres"
        program, data = fetch(POSTGRES), folder / "data"
        initdb = [program.with_name("initdb"), "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run([*NOT_AS_ROOT, *initdb, data], check=True, capture_output=True)
        argv = [*NOT_AS_ROOT, program, "-D", data, "-h", LOOPBACK, "-p", str(self.port), "-k", ""]
        super().__init__("postgres", argv, log_path=folder / "postgres.log")

    def kill(self):
        # Its children leave the process group. This signal ends them all, with no clean shutdown.
        if self.running:
            self.signal(signal.SIGQUIT)
            self.wait()
        super().kill()


class PgBouncer(Server):
    """Pools by transaction, over two connections that it uses in turn."""

    ready = "process up"

    def __init__(self, folder, postgres):
        port = free_port()
        self.url = f"postgresql+psycopg://postgres@{LOOPBACK}:{port}/postgres"
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={LOOPBACK} port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {LOOPBACK}\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\n"
        )
        argv = [*NOT_AS_ROOT, system_program("pgbouncer", "pgbouncer"), folder / "pgbouncer.ini"]
        super().__init__("pgbouncer", argv, log_path=folder / "pgbouncer.log")


class MySql(Server):
    ready = "mysqld: ready for connections"

    def __init__(self, folder, *, mariadb=False):
        port, data = free_port(), folder / "data"
        scheme = "mariadb" if mariadb else "mysql"
        self.url = f"{scheme}+pymysql://root@{LOOPBACK}:{port}/shop"
        program = system_program("mariadbd", "mariadb-server-core") if mariadb else fetch(MYSQLD)
        argv = [*NOT_AS_ROOT, program, "--no-defaults", f"--datadir={data}"]
        if mariadb:
            self.ready = "mariadbd: ready for connections"
            data.mkdir()
            subprocess.run([*argv, "--bootstrap"], input=b"CREATE DATABASE shop;\n", check=True)
            argv += ["--skip-grant-tables"]
        else:
            subprocess.run([*argv, "--initialize-insecure"], check=True, capture_output=True)
            (folder / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS shop;\n")
            argv += ["--mysqlx=OFF", f"--init-file={folder / 'init.sql'}", "--skip-log-bin"]
        argv += [f"--bind-address={LOOPBACK}", f"--port={port}", "--socket=socket"]
        # A zone other than UTC shows that the clock does not depend on the session's.
        argv += ["--default-time-zone=+05:30"]
        super().__init__(scheme, argv, log_path=folder / "mysqld.log")


class Etcd(Process):
    def __init__(self, folder, *flags, certificate=None):
        self.url = f"{'https' if certificate else 'http'}://{LOOPBACK}:{free_port()}"
        peer = f"http://{LOOPBACK}:{free_port()}"
        argv = [
            fetch(ETCD),
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            # A short election timeout lowers etcd's shortest lease to one second.
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *flags,
        ]
        if certificate:
            cert, key = certificate
            argv += [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"]
            argv += ["--client-cert-auth"]
        super().__init__("etcd", argv, log_path=folder / "etcd.log")

    def is_ready(self):
        return "serving insecure client requests" in self.log or "serving client" in self.log


class KubeApiServer(Process):
    """An API server with RBAC and nothing else: no controller, scheduler or node."""

    def __init__(self, folder, etcd):
        self.folder, self.port = folder, free_port()
        self.ca_file = folder / "certs" / "apiserver.crt"
        self.kubeconfig = self.write_kubeconfig("admin", "admin-token")
        self.url = f"kubernetes:{self.kubeconfig}"
        (folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "accounts.key").write_bytes(key)
        argv = [
            fetch(KUBE_APISERVER),
            f"--etcd-servers={etcd.url}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={self.port}",
            f"--cert-dir={folder / 'certs'}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            f"--service-account-key-file={folder / 'accounts.key'}",
            f"--service-account-signing-key-file={folder / 'accounts.key'}",
            f"--service-account-issuer=https://{LOOPBACK}:{self.port}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
        ]
        super().__init__("kube-apiserver", argv, log_path=folder / "kube-apiserver.log")

    def write_kubeconfig(self, name, token):
        cluster = {
            "server": f"https://{LOOPBACK}:{self.port}",
            "certificate-authority": str(self.ca_file),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": "test", "user": name}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def is_ready(self):
        if "Serving securely" not in self.log:
            return False
        paths = ("/readyz", "/api/v1/namespaces/default")
        return all(self.kubectl("get", "--raw", p, check=False).returncode == 0 for p in paths)

    def kubectl(self, *args, check=True, input=None):
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}"]
        argv = [fetch(KUBECTL), *own, *map(str, args)]
        done = subprocess.run(argv, capture_output=True, text=True, input=input)
        assert not (check and done.returncode), done.stderr
        return done


def pause(process, url):
    """Send SIGSTOP. With SQLite, pick a moment at which the process has not locked the file."""

    def paused():
        process.send_signal(signal.SIGSTOP)
        if not url.startswith("sqlite"):
            return True
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=0.5)) as database:
            try:
                return database.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                process.send_signal(signal.SIGCONT)
                return False

    wait_for(paused)

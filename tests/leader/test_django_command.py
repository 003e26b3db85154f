"""`manage.py run_if_leader`, in real processes."""

import signal

import pytest

from outbox.leader import Election, MongoLeases, SqlLeases
from tests.support.waiting import wait_for

FIRST_SIGNAL_IS_MISSED = """
import signal
_kill = signal.pthread_kill
signal.pthread_kill = lambda *_: setattr(signal, "pthread_kill", _kill)
"""
STUBBORN = """
import time
try:
    print("started", flush=True)
    while True:
        time.sleep(0.05)
except SystemExit:
    print("goes on", flush=True)
    time.sleep(600)
"""
FOREVER = "import time; print('started', flush=True); time.sleep(600)"


@pytest.fixture
def manage(spawn, tmp_path):
    def start(settings, *args):
        text = f"SECRET_KEY = 'k'\nINSTALLED_APPS = ['outbox.django']\n{settings}\n"
        (tmp_path / "shop_settings.py").write_text(text)
        env = {"DJANGO_SETTINGS_MODULE": "shop_settings", "PYTHONDONTWRITEBYTECODE": "1"}
        return spawn("-m", "django", "run_if_leader", *args, env=env, cwd=tmp_path)

    return start


def ended(process):
    return process.wait(60), process.output.read_text()


@pytest.fixture
def on_mongo(mongo_server, db):
    database = {"ENGINE": "django_mongodb_backend", "HOST": mongo_server.url, "NAME": db.name}
    return f"DATABASES = {{'default': {database}}}"


def test_one_of_two_ticks_runs_the_command_with_its_arguments(manage, on_mongo):
    show = "from outbox.leader import current_lease; print('ran as', current_lease().name)"
    command = ["--min-hold", "10m", "shell", "-v", "0", "-c", show]
    assert sorted(map(ended, [manage(on_mongo, *command) for _ in range(2)])) == [
        (0, "Skipped shell: another node leads 'django:shell'.\n"),
        (0, "ran as django:shell\n"),
    ]


def test_a_lost_lease_stops_the_command_even_if_it_misses_a_signal(manage, on_mongo, db):
    settings = f"{on_mongo}\n{FIRST_SIGNAL_IS_MISSED}"
    process = manage(settings, "--name", "job", "--lease-time", "3s", "shell", "-c", FOREVER)
    wait_for(lambda: "started" in process.output.read_text())
    process.send_signal(signal.SIGSTOP)
    with Election(MongoLeases(db, timeout=60), "job", wait_time=60).hold():
        process.send_signal(signal.SIGCONT)
        code, output = ended(process)
    assert (code, "CommandError: the lease 'job' is lost" in output) == (1, True)


def test_a_lost_lease_stops_a_command_that_outlived_a_sigterm(manage, on_mongo, db):
    process = manage(on_mongo, "--name", "job", "--lease-time", "3s", "shell", "-c", STUBBORN)
    wait_for(lambda: "started" in process.output.read_text())
    process.terminate()
    wait_for(lambda: "goes on" in process.output.read_text())
    process.send_signal(signal.SIGSTOP)
    with Election(MongoLeases(db, timeout=60), "job", wait_time=60).hold():
        process.send_signal(signal.SIGCONT)
        code, output = ended(process)
    assert (code, "CommandError: the lease 'job' is lost" in output) == (1, True)


def test_sigterm_releases_the_lease_in_the_configured_backend(manage, sqlite_server):
    backend = f"outbox.leader.SqlLeases('{sqlite_server.url}')"
    settings = f"import outbox.leader\nOUTBOX_LEASE_BACKEND = {backend}"
    process = manage(settings, "--lease-time", "10m", "shell", "-c", FOREVER)
    wait_for(lambda: "started" in process.output.read_text(), message=process.output.read_text)
    assert len(SqlLeases(sqlite_server.url).snapshot()) == 1
    process.terminate()
    assert ended(process)[0] == 143
    assert SqlLeases(sqlite_server.url).snapshot() == []


@pytest.mark.parametrize(
    ("settings", "command", "advice"),
    [
        ("", "check", "set OUTBOX_LEASE_BACKEND"),
        ("", "chek", "there is no command 'chek'"),
        ("OUTBOX_LEASE_BACKEND = 'shop.leases'", "check", "cannot be imported"),
    ],
)
def test_a_mistake_is_an_error_and_no_skip(manage, settings, command, advice):
    code, output = ended(manage(settings, command))
    assert (code, advice in output, "Traceback" in output) == (1, True, False), output

import logging
import re
import threading
from ipaddress import ip_network
from pathlib import Path

import pytest

from outbox import ConfigurationError, Outbox, logs
from outbox.settings import DEFAULTS, load_settings

ROOT = Path(__file__).parents[2]
NOTHING = (None, (), "")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 30),
        ("0.5", 0.5),
        ("500ms", 0.5),
        ("30s", 30),
        ("5m", 300),
        ("12h", 43200),
        ("7d", 604800),
    ],
)
def test_durations(monkeypatch, text, seconds):
    monkeypatch.setenv("OUTBOX_RETENTION", text)
    assert load_settings().retention == seconds


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("RETENTION", "-1", "not a duration"),
        ("RETENTION", "nan", "not a duration"),
        ("POLL_INTERVAL", "0", "greater than 0"),
        ("CLAIM_TIMEOUT", "15", "longer than OUTBOX_REQUEST_TIMEOUT"),
        ("LEASE_TIME", "1", "longer than OUTBOX_POLL_INTERVAL"),
        ("BATCH_SIZE", "many", "integer"),
        ("BATCH_SIZE", "1.5", "integer"),
        ("BATCH_SIZE", "0", "from 1 to 10,000"),
        ("BATCH_SIZE", "10001", "from 1 to 10,000"),
        ("RECOVERY_REFILL", "maybe", "true or false"),
        ("LOG_LEVEL", "loud", "DEBUG, INFO, WARNING or ERROR"),
        ("ENVIRONMENT", "a:b", "letters, digits"),
        ("COLLECTION_PREFIX", "shop\n", "letters, digits"),
        ("CA_FILE", "absent.pem", "no file 'absent.pem'"),
        ("PROXY_URL", "socks5://hush@proxy", "http:// or https://"),
        ("ALLOW_NETWORKS", "10.0.0.0/8, nonsense", "nonsense"),
        ("SECRET_KEY", "hush", "32 or more"),
        ("MONGO_URL", "postgres://user:hush@db", "mongodb://"),
        ("PUBLIC_URL", "https://user:hush@shop.example", "without a login"),
        ("PORTAL_NAME", "x" * 101, "100 characters"),
        ("PORTAL_LOGO", "//elsewhere.example/logo.svg", "a URL or a path"),
        ("PORTAL_LOGO", "https://a.example; script-src */a", "a URL or a path"),
        ("PORTAL_COLOR", "red; x", "colour"),
        ("PORTAL_ORIGINS", "https://a.example,*", "origins"),
        ("PORTAL_ORIGINS", "https://a.example/app", "without a path"),
        ("BROKER_URL", "sqs://hush@", "redis://"),
    ],
)
def test_a_bad_value_is_named_and_no_secret_is_shown(monkeypatch, name, value, said):
    monkeypatch.setenv(f"OUTBOX_{name}", value)
    with pytest.raises(ConfigurationError, match=f"OUTBOX_{name}.*{said}") as caught:
        load_settings()
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("batch_size", " 10_000 ", 10_000),
        ("recovery_batch_limit", "0", 0),
        ("recovery_refill", "Off", False),
        ("tenant_from_host", "1", True),
        ("log_level", "debug", "DEBUG"),
        ("handler_path", "a/b", Path("a/b")),
        ("allow_networks", "10.1.2.3/8,, ::1", (ip_network("10.0.0.0/8"), ip_network("::1"))),
        ("batch_size", "", 500),
        ("public_url", "https://shop.example/outbox/", "https://shop.example/outbox"),
        ("portal_color", "#0af", "#00aaff"),
        ("portal_logo", "/logo.svg?v=2", "/logo.svg?v=2"),
        ("portal_origins", "https://*.a.io/, http://b:81", ("https://*.a.io", "http://b:81")),
    ],
)
def test_values_as_people_write_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"OUTBOX_{name.upper()}", text)
    settings = load_settings()
    assert getattr(settings, name) == value
    assert getattr(settings.changed(retention=1), name) == value


def test_every_bad_value_is_named_at_once():
    with pytest.raises(ConfigurationError, match=r"OUTBOX_BATCH: .*_SLOTS: .*_RETENTION: "):
        load_settings(batch=1, worker_slots=True, retention=None)


def test_settings_hide_their_secrets_and_cannot_be_changed():
    settings = load_settings(
        mongo_url="mongodb://u:hush@db", old_secret_keys="hush", api_token="hush"
    )
    assert settings.old_secret_keys[0].get_secret_value() == "hush"
    assert "hush" not in f"{settings} {vars(settings)} {settings.api_token}"
    with pytest.raises(ValueError, match="frozen"):
        settings.batch_size = 1


def test_any_longer_claim_and_lease_are_valid():
    settings = load_settings(claim_timeout="15.001", lease_time="1001ms")
    assert (settings.claim_timeout, settings.lease_time) == (15.001, pytest.approx(1.001))


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("mongodb://a:1,b:2/shop?w=1", "shop"),
        ("mongodb://a/?replicaSet=x/y", "outbox"),
        ("mongodb://a", "outbox"),
    ],
)
def test_the_database_is_the_urls_path(url, name):
    assert load_settings(mongo_url=url).database_name == name


def test_the_environment_wins_over_the_file(monkeypatch):
    Path(".env").write_text("OUTBOX_BATCH_SIZE=7\nOUTBOX_HANDLERS=a.b, c\nOTHER=1\n")
    monkeypatch.setenv("OUTBOX_BATCH_SIZE", "8")
    settings = load_settings()
    assert (settings.batch_size, settings.handlers) == (8, ("a.b", "c"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_the_file_as_editors_save_it(encoding, end):
    Path(".env").write_bytes(f"OUTBOX_API_TOKEN=é${{x}}{end}OUTBOX_BATCH_SIZE=7".encode(encoding))
    settings = load_settings()
    assert (settings.api_token.get_secret_value(), settings.batch_size) == ("é${x}", 7)


@pytest.mark.parametrize(
    ("first", "appended"),
    [
        ("utf-8", "utf-16"),
        ("utf-8", "utf-16-le"),
        ("utf-8-sig", "utf-8-sig"),
        ("utf-16", "utf-16"),
        ("utf-16", "utf-8"),
    ],
)
def test_a_setting_appended_in_another_encoding_is_refused_by_its_line(first, appended):
    start = "A=1\r\nOUTBOX_BATCH_SIZE=7\r\n".encode(first)
    Path(".env").write_bytes(start + "OUTBOX_MAX_ATTEMPTS=3\r\n".encode(appended))
    with pytest.raises(ConfigurationError, match=r"line 3: .*encoding"):
        load_settings()
    Path(".env").write_bytes(start + "THEIRS=3\r\n".encode(appended))
    assert load_settings().batch_size == 7


def test_only_our_own_lines_have_to_be_readable(db):
    theirs = "# Café\nSHOP_NAME=Café\nno value here\n".encode("latin-1")
    Path(".env").write_bytes(theirs + b"OUTBOX_COLLECTION_PREFIX=shop_\n")
    event_id = Outbox(db).publish("order.paid", {})
    assert db.shop_events.distinct("eventId") == [event_id]
    for ours, said in [(b"OUTBOX_API_TOKEN=caf\xe9", "save the file"), (b"OUTBOX_X='a", "quote")]:
        Path(".env").write_bytes(theirs + ours)
        with pytest.raises(ConfigurationError, match=f".env, line 4: .*{said}"):
            load_settings()


def test_only_load_settings_reads_the_environment(monkeypatch):
    settings = load_settings(retention=1)
    monkeypatch.setenv("OUTBOX_BATCH_SIZE", "8")
    assert settings.changed(lease_time=2).given == {"retention": 1, "lease_time": 2}


def test_a_mistyped_name_gets_a_suggestion(monkeypatch, caplog):
    monkeypatch.setenv("OUTBOX_MAX_ATEMPTS", "3")
    load_settings()
    assert "did you mean OUTBOX_MAX_ATTEMPTS?" in caplog.text


def test_the_manual_lists_every_setting_with_its_default():
    page = (ROOT / "docs/reference/settings.md").read_text()
    rows = re.findall(r"^\| `OUTBOX_(\w+)` \| (?:`(.*?)`)?", page, re.MULTILINE)
    assert {name.lower() for name, _ in rows} == set(DEFAULTS)
    documented = load_settings(**{name.lower(): text for name, text in rows if text})
    assert dict(documented) == DEFAULTS
    assert documented.given.keys() == {name for name in DEFAULTS if DEFAULTS[name] not in NOTHING}


def test_users_text_cannot_forge_a_log_line():
    record = logging.makeLogRecord({"name": "outbox.x", "msg": "a\nb\x1b[2J", "eventId": 'c\n"d"'})
    assert logs.TextFormatter().format(record).endswith(r'a\nb\x1b[2J eventId="c\n\"d\""')
    record.exc_info = (ValueError, ValueError("a\n[forged]\x1b"), None)
    assert logs.TextFormatter().format(record).endswith("\n  [forged]\\x1b")


def test_an_outage_is_one_line_without_credentials(caplog):
    caplog.set_level(logging.INFO, "test")
    outage = logs.Outage(logging.getLogger("test"), "poll")
    for _ in range(100):
        outage.failed(OSError("no route to redis://user:hush@broker/0"))
    outage.ended()
    outage.ended()
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert "redis://broker/0" in caplog.text


def test_an_outage_is_one_line_when_threads_fail_together(caplog):
    outage = logs.Outage(logging.getLogger("test"), "poll")

    class ErrorThatIsSlowToPrint(OSError):
        def __str__(self):
            other = threading.Thread(target=outage.failed, args=[OSError("down")])
            other.start()
            other.join()
            return "down"

    outage.failed(ErrorThatIsSlowToPrint())
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert outage.failures == 2

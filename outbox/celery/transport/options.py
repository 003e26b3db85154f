"""Turns OUTBOX_BROKER_URL and the deployment's Celery settings into kombu's arguments."""

import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from kombu.utils.url import parse_url

from outbox.celery.configuration import celery_overrides
from outbox.errors import ConfigurationError
from outbox.settings import Settings

# Ticks that nobody takes replace each other, so they cannot pile up while workers are down.
MAX_WAITING_TICKS = 8

_FAMILIES = {
    **dict.fromkeys(("redis", "rediss"), "redis"),
    **dict.fromkeys(("amqp", "amqps", "pyamqp"), "amqp"),
    "sentinel": "sentinel",
}
# Our Redis channel depends on these options, so the deployment cannot change them.
_FIXED_ON_REDIS = {
    # Recovery sends a lost message again, so the broker need not track what it handed out.
    "ack_emulation": False,
    "priority_steps": [0],
    "queue_order_strategy": "round_robin",
    "polling_interval": None,
    "max_waiting_ticks": MAX_WAITING_TICKS,
}


def family(url: str) -> str | None:
    """Return "redis", "sentinel" or "amqp", or None for a broker that the outbox cannot use."""
    return _FAMILIES.get(url.partition("://")[0])


def broker_urls(settings: Settings) -> list[str]:
    """List the brokers in order of preference. A list of Sentinels leads to a single broker."""
    urls = _split(settings.broker_url.get_secret_value())
    if {family(url) for url in urls} - {family(urls[0])}:
        raise ConfigurationError(
            "OUTBOX_BROKER_URL must list brokers of one kind, each as a whole URL, with ';' "
            "between them: write a ';' in a password as %3B"
        )
    return [";".join(urls)] if family(urls[0]) == "sentinel" else urls


def label(urls: str) -> str:
    """Return a URL, or a list of them, without credentials or options."""
    labels = []
    for parts in map(_parts, _split(urls)):
        port = f":{parts['port']}" if parts["port"] else ""
        labels.append(
            f"{parts['transport']}://{parts['hostname']}{port}/{parts['virtual_host'] or ''}"
        )
    return ";".join(labels)


def connection_arguments(settings: Settings, url: str, *, once: bool = False) -> dict[str, Any]:
    """Return the keyword arguments of a kombu `Connection` to one of `broker_urls`."""
    overrides, timeout, urls = celery_overrides(), settings.broker_timeout, _split(url)
    given = dict(overrides.get("broker_transport_options") or {})
    given_tls = overrides.get("broker_use_ssl")
    if family(url) == "amqp":
        tls = _amqp_tls(settings, url, given_tls)
        options = {"read_timeout": timeout, "write_timeout": timeout} | given
        options["confirm_publish"] = True
    else:
        query = {name: value for one in urls for name, value in _parts(one).items()}
        tls = _redis_tls(settings, url, (given_tls or {}) | query.get("ssl", {}))
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        options = timeouts | {"socket_keepalive": True} | given | _FIXED_ON_REDIS
        if family(url) == "sentinel":
            options |= _sentinel_options(options, query, timeouts)
    if once:
        options["max_retries"] = 0
    return {
        "hostname": ";".join(map(_without_our_query, urls)),
        "connect_timeout": timeout,
        "login_method": overrides.get("broker_login_method"),
        "ssl": tls,
        "transport_options": options,
    }


def _redis_tls(settings: Settings, url: str, given: dict[str, Any]) -> Any:
    if not (url.startswith("rediss") or given):
        return False
    trusted = {"ssl_ca_certs": str(settings.ca_file)} if settings.ca_file else {}
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED} | trusted | given


def _amqp_tls(settings: Settings, url: str, given: Any) -> Any:
    if given:
        trusted = {"ca_certs": str(settings.ca_file)} if settings.ca_file else {}
        return trusted | given if isinstance(given, dict) else trusted or given
    if not url.startswith("amqps"):
        return False
    context: dict[str, Any] = {"check_hostname": True}
    if settings.ca_file:  # a private authority is trusted beside the system's, not in their place
        system = ssl.get_default_verify_paths()
        private = settings.ca_file.read_text("ascii", "ignore")
        context |= {"cafile": system.cafile, "capath": system.capath, "cadata": private}
    # py-amqp sets a timeout only after it has wrapped the socket, and then makes the handshake.
    hostname = _parts(url)["hostname"]
    return {"context": context, "server_hostname": hostname, "do_handshake_on_connect": False}


def _sentinel_options(
    options: dict[str, Any], query: dict[str, Any], timeouts: dict[str, float]
) -> dict[str, Any]:
    if not (master := query.get("master_name") or options.get("master_name")):
        raise ConfigurationError(
            "OUTBOX_BROKER_URL names Sentinels but no master: add ?master_name=NAME to it, or set "
            "master_name in broker_transport_options"
        )
    login = {"password": query["sentinel_password"]} if "sentinel_password" in query else {}
    sentinels = timeouts | (options.get("sentinel_kwargs") or {}) | login
    return {"master_name": master, "sentinel_kwargs": sentinels}


def _without_our_query(url: str) -> str:
    """Kombu would refuse the Sentinel options, and let those for TLS replace all the others."""
    address, _, query = url.partition("?")
    ours = ("ssl" if url.startswith("amqps") else "ssl_", "master_name", "sentinel_password")
    kept = urlencode([pair for pair in parse_qsl(query) if not pair[0].startswith(ours)])
    return f"{address}?{kept}" if kept else address


def _split(urls: str) -> list[str]:
    return [url.strip() for url in urls.split(";") if url.strip()]


def _parts(url: str) -> dict[str, Any]:
    with suppress(ValueError):
        # With a bare "/" in it, a password would pass for the virtual host, which is shown.
        if "@" not in urlsplit(url).path:
            return dict(parse_url(url))
    raise ConfigurationError(
        "OUTBOX_BROKER_URL cannot be read: check its host and port, and percent-encode the "
        "user name, the password and the virtual host"
    )

"""The fields of a Kafka endpoint, and how its target is built."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from outbox.endpoints.kinds import Spec, Target
from outbox.endpoints.options import Option, blaming
from outbox.endpoints.urls import MASK, check_url_text
from outbox.errors import InvalidInput

SecurityProtocol = Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"]
SaslMechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]

MAX_CREDENTIAL = 4096
MAX_PRODUCER_OPTIONS = 32_768  # This many characters of JSON leave room for PEM certificates.
_SERVER = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[1-9][0-9]{0,4})?", re.ASCII)
_TOPIC = re.compile(r"(?!\.\.?$)[\w.-]{1,249}", re.ASCII)
# These would weaken what "done" means, replace a field, or run a program on the worker.
_RESERVED_OPTION = re.compile(
    r"(topic\.)?(acks|request\.required\.acks|(message|delivery)\.timeout\.ms)|transactional\.id"
    r"|delivery\.report\.only\.error|bootstrap\.servers|metadata\.broker\.list|security\.protocol"
    r"|sasl\.(username|password)|plugin\.library\.paths|sasl\.kerberos\.kinit\.cmd|.*_cb"
    r"|ssl\.engine\..*|ssl\.providers|test\..*|logger|on_delivery"
)


def kafka_target(
    bootstrap_servers: str,
    topic: str,
    *,
    security_protocol: str | None = None,
    sasl_mechanism: str | None = None,
    username: str | None = None,
    password: str | None = None,
    producer_options: Mapping[str, Any] | None = None,
) -> Target:
    with blaming("bootstrap_servers"):
        shown = {"bootstrapServers": _check_servers(bootstrap_servers)}
    with blaming("topic"):
        if not isinstance(topic, str) or not _TOPIC.fullmatch(topic):
            raise InvalidInput("the topic must be 1 to 249 letters, digits, '.', '_' or '-'")
        shown["topic"] = topic
    with blaming("security_protocol"):
        if security_protocol:
            shown["securityProtocol"] = _choose(security_protocol, SecurityProtocol)
        if username and shown.get("securityProtocol") in ("plaintext", "ssl"):
            raise InvalidInput("a username needs the security protocol sasl_ssl or sasl_plaintext")
    with blaming("sasl_mechanism"):
        if sasl_mechanism:
            shown["saslMechanism"] = _choose(sasl_mechanism, SaslMechanism)
    with blaming("producer_options"):
        secret: dict[str, Any] = {"producerOptions": _check_options(producer_options or {})}
    if username or password:
        shown["username"] = _check_credential("username", username)
        secret["password"] = _check_credential("password", password)
    return Target(shown, shown | secret)


def _check_servers(text: str) -> str:
    servers = re.split(r"[,\s]+", check_url_text("the list of servers", text).strip(","))
    if not all(map(_SERVER.fullmatch, servers)):
        raise InvalidInput(
            "write the servers as host:9092, with commas between them; the security protocol and "
            "the login have fields of their own"
        )
    return ",".join(servers)


def _choose(value: object, choices: Any) -> str:
    known: tuple[str, ...] = get_args(choices)
    for choice in known:
        if choice.lower() == str(value).lower():
            return choice
    raise InvalidInput(f"{value!r:.40} is not known: use {', '.join(known)}")


def _check_credential(field: str, value: object) -> str:
    text = value.strip("\r\n") if isinstance(value, str) else ""
    with blaming(field):
        if not 0 < len(text) <= MAX_CREDENTIAL or not text.isprintable() or text == MASK:
            raise InvalidInput(
                f"the {field} is missing or not valid: give both a username and a password, "
                f"each as up to {MAX_CREDENTIAL:,} printable characters"
            )
    return text


def _check_options(options: object) -> dict[str, Any]:
    if not isinstance(options, Mapping) or not all(
        isinstance(name, str) and isinstance(value, str | int | float)
        for name, value in options.items()
    ):
        raise InvalidInput(
            "the producer options must be an object of texts, numbers and booleans, such as "
            '{"compression.type": "zstd"}; in TOML, put each dotted name in quotes'
        )
    if len(json.dumps(dict(options))) > MAX_PRODUCER_OPTIONS:
        raise InvalidInput(f"the producer options are over {MAX_PRODUCER_OPTIONS:,} characters")
    if reserved := next(filter(_RESERVED_OPTION.fullmatch, options), None):
        raise InvalidInput(f"the producer option {reserved!r:.60} cannot be set: leave it out")
    return dict(options)


KAFKA = Spec(
    "a Kafka topic",
    lambda shown: f"Kafka topic {shown['topic']} on {shown['bootstrapServers']}",
    (
        Option(
            "bootstrap_servers", str, "Servers", "Kafka brokers, such as a:9092,b:9092.",
            required=True, changeable=True,
        ),
        Option("topic", str, "Topic", "The topic, which must exist.", required=True),
        Option(
            "security_protocol", SecurityProtocol, "Security protocol",
            "By default sasl_ssl with a username, and plaintext without.",
        ),
        Option("sasl_mechanism", SaslMechanism, "SASL mechanism", "By default PLAIN."),
        Option("username", str, "Username", "The Kafka user.", changeable=True, secret=True),
        Option("password", str, "Password", "That user's password.", changeable=True, secret=True),
        Option("producer_options", dict[str, Any], "Producer options", "For librdkafka."),
    ),
    lambda _, **given: kafka_target(**given),
    sender="outbox.endpoints.kafka.sender:KafkaSender",
    requires=("confluent_kafka", "celery-mongo-outbox[kafka]"),
)  # fmt: skip

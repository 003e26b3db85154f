"""The fields of a Kafka endpoint, and how its target is built."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from outbox.endpoints.checks import matching, one_of
from outbox.endpoints.kinds import Spec, Target
from outbox.endpoints.options import InvalidOption, Option, checked_fields
from outbox.endpoints.urls import MASK, check_url_text
from outbox.errors import InvalidInput

SecurityProtocol = Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"]
SaslMechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]

MAX_CREDENTIAL = 4096
MAX_PRODUCER_OPTIONS = 32_768  # This many characters of JSON leave room for PEM certificates.
_SERVER = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[1-9][0-9]{0,4})?", re.ASCII)
# These would weaken what "done" means, replace a field, or run a program on the worker.
_RESERVED_OPTION = re.compile(
    r"(topic\.)?(acks|request\.required\.acks|(message|delivery)\.timeout\.ms)|transactional\.id"
    r"|delivery\.report\.only\.error|bootstrap\.servers|metadata\.broker\.list|security\.protocol"
    r"|sasl\.(username|password)|plugin\.library\.paths|sasl\.kerberos\.kinit\.cmd|.*_cb"
    r"|ssl\.engine\..*|ssl\.providers|test\..*|logger|on_delivery"
)


def kafka_target(bootstrap_servers: str, topic: str, **given: Any) -> Target:
    given |= {"bootstrap_servers": bootstrap_servers, "topic": topic}
    secret: dict[str, Any] = {"producerOptions": {}} | checked_fields(KAFKA.fields, given)
    if ("username" in secret) != ("password" in secret):
        missing = "password" if "username" in secret else "username"
        raise InvalidOption(f"the {missing} is missing: give both, or neither", missing)
    if "username" in secret and secret.get("securityProtocol") in ("plaintext", "ssl"):
        advice = "a username needs the security protocol sasl_ssl or sasl_plaintext"
        raise InvalidOption(advice, "security_protocol")
    hidden = ("password", "producerOptions")
    return Target({name: text for name, text in secret.items() if name not in hidden}, secret)


def _check_servers(text: str) -> str:
    servers = re.split(r"[,\s]+", check_url_text("the list of servers", text).strip(","))
    if not all(map(_SERVER.fullmatch, servers)):
        raise InvalidInput(
            "write the servers as host:9092, with commas between them; the security protocol and "
            "the login have fields of their own"
        )
    return ",".join(servers)


def _check_credential(value: object) -> str:
    text = value.strip("\r\n") if isinstance(value, str) else ""
    if not 0 < len(text) <= MAX_CREDENTIAL or not text.isprintable() or text == MASK:
        raise InvalidInput(
            f"give the real username and password, each in up to {MAX_CREDENTIAL:,} characters"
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


_credential = partial(Option, changeable=True, secret=True, check=_check_credential)
KAFKA = Spec(
    summary="a Kafka topic",
    describe=lambda shown: f"Kafka topic {shown['topic']} on {shown['bootstrapServers']}",
    fields=(
        Option(
            "bootstrap_servers", str, "Servers", "Kafka brokers, such as a:9092,b:9092.",
            required=True, changeable=True, check=_check_servers,
        ),
        Option(
            "topic", str, "Topic", "The topic, which must exist.", required=True,
            check=matching("the topic", r"(?!\.\.?$)[\w.-]{1,249}", "use letters, digits and ._-"),
        ),
        Option(
            "security_protocol", SecurityProtocol, "Security protocol",
            "By default sasl_ssl with a username, and plaintext without.",
            check=one_of("the security protocol", SecurityProtocol),
        ),
        Option(
            "sasl_mechanism", SaslMechanism, "SASL mechanism", "By default PLAIN.",
            check=one_of("the SASL mechanism", SaslMechanism),
        ),
        _credential("username", str, "Username", "The Kafka user."),
        _credential("password", str, "Password", "That user's password."),
        Option(
            "producer_options", dict[str, Any], "Producer options", "For librdkafka.",
            check=_check_options,
        ),
    ),
    build=lambda _, **given: kafka_target(**given),
    sender="outbox.endpoints.kafka.sender:KafkaSender",
    requires=("confluent_kafka", "celery-mongo-outbox[kafka]"),
)  # fmt: skip

"""The SQS message for one event. Its body is the payload, with no envelope."""

import hashlib
import json
import re
from typing import Any

from outbox.endpoints.headers import ROUTING_KEY_HEADER
from outbox.errors import InvalidEvent, TooLarge
from outbox.model.customers import key_for_brokers
from outbox.model.event import Event

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_ATTRIBUTES = 10
OTHER_HEADERS = "outbox-headers"

_FORBIDDEN_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ATTRIBUTE_NAME = re.compile(r"(?i)(?!aws\.|amazon\.)(?=.{1,256}$)[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_FIFO_ID = re.compile(r"[!-~]{1,128}")


def build_message(queue_url: str, event: Event) -> dict[str, Any]:
    """Return the arguments of `SendMessage`, or raise `InvalidEvent` if SQS can never take it."""
    attributes = _attributes(event)
    size = len(event.body) + sum(len(f"{n}String{v}".encode()) for n, v in attributes.items())
    if size > MAX_MESSAGE_BYTES:
        raise TooLarge(
            f"the message has {size:,} bytes with its attributes, over SQS's limit of "
            f"{MAX_MESSAGE_BYTES:,}: send a reference to the data"
        )
    message = {
        "QueueUrl": queue_url,
        "MessageBody": _text(event.body),
        "MessageAttributes": {
            name: {"DataType": "String", "StringValue": value} for name, value in attributes.items()
        },
    }
    if queue_url.endswith(".fifo"):
        message["MessageGroupId"] = _fifo_id(key_for_brokers(event) or event.webhook_id)
        message["MessageDeduplicationId"] = _fifo_id(event.webhook_id)
    return message


def _text(body: bytes) -> str:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        raise InvalidEvent("SQS carries only UTF-8 text: publish binary data as base64") from None
    if not text:
        raise InvalidEvent("SQS refuses an empty message: give the event a payload")
    if found := _FORBIDDEN_CHARACTER.search(text):
        raise InvalidEvent(f"SQS refuses the character U+{ord(found[0]):04X}: escape or remove it")
    return text


def _attributes(event: Event) -> dict[str, str]:
    """Make each header an attribute. Those that SQS would refuse share one attribute, as JSON."""
    attributes = {
        "webhook-id": event.webhook_id,
        ROUTING_KEY_HEADER: event.routing_key,
        "content-type": event.content_type,
    }
    reserved = {*attributes, OTHER_HEADERS}
    others: dict[str, str] = {}
    # Tracing libraries look for their attribute by name, so it gets a place first.
    for name in sorted(event.headers, key=lambda name: (name != "traceparent", name)):
        if name.lower() in reserved:
            continue
        value, has_room = event.headers[name], len(attributes) < MAX_ATTRIBUTES - 1
        valid = _ATTRIBUTE_NAME.fullmatch(name) and value and not _FORBIDDEN_CHARACTER.search(value)
        (attributes if has_room and valid else others)[name] = value
    if others:
        attributes[OTHER_HEADERS] = json.dumps(others)
    return {name: value for name, value in attributes.items() if value}


def _fifo_id(text: str) -> str:
    return text if _FIFO_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()

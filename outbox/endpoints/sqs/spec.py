"""The fields of an SQS endpoint, and how its target is built."""

import re
from typing import Any

from outbox.endpoints.checks import matching
from outbox.endpoints.kinds import Spec, Target
from outbox.endpoints.options import InvalidOption, Option, checked_fields
from outbox.endpoints.urls import check_url_text, parse_webhook_url
from outbox.errors import InvalidInput

_QUEUE_PATH = re.compile(r"(/[\w.-]+)+/[\w-]{1,80}(\.fifo)?", re.ASCII)
_REGION_IN_HOST = re.compile(r"(?:^|\.)sqs(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)\.")
_KEY = r"[!-)+-~]{1,256}"  # A key has no spaces, and none of a mask's stars.
_KEY_ADVICE = "give both keys as AWS issued them, or neither to use the worker's own AWS role"


def sqs_target(queue_url: str, **given: Any) -> Target:
    secret = checked_fields(SQS.fields, given | {"queue_url": queue_url})
    if "region" not in secret and not region_in(secret["queueUrl"]):
        raise InvalidOption("the queue URL names no region: give one, such as eu-west-1", "region")
    if ("accessKeyId" in secret) != ("secretAccessKey" in secret):
        missing = "secret_access_key" if "accessKeyId" in secret else "access_key_id"
        raise InvalidOption(f"{missing} is missing: {_KEY_ADVICE}", missing)
    return Target(
        {name: text for name, text in secret.items() if name != "secretAccessKey"}, secret
    )


def region_in(queue_url: str) -> str | None:
    match = _REGION_IN_HOST.search(parse_webhook_url(queue_url).host)
    return match[1] if match else None


def _check_queue_url(text: str) -> str:
    text = check_url_text("the queue URL", text).rstrip("/")
    url = parse_webhook_url(text) if text.lower().startswith(("http://", "https://")) else None
    if url is None or url.userinfo or url.query or not _QUEUE_PATH.fullmatch(url.path):
        raise InvalidInput(
            "give the queue's URL, such as https://sqs.eu-west-1.amazonaws.com/123456789012/orders"
            ", and not its ARN or name; credentials have fields of their own"
        )
    return f"{url.scheme}://{url.authority}{url.path}"


SQS = Spec(
    summary="an Amazon SQS queue",
    describe=lambda shown: f"SQS queue {shown['queueUrl']}",
    fields=(
        Option(
            "queue_url", str, "Queue URL", "The queue's URL. A FIFO queue's ends in .fifo.",
            required=True, changeable=True, check=_check_queue_url,
        ),
        Option(
            "region", str, "Region", "The AWS region, if the URL names none.", changeable=True,
            check=matching("the region", "[a-z0-9][a-z0-9-]{0,62}", "write it like eu-west-1"),
        ),
        Option(
            "access_key_id", str, "Access key id",
            "An AWS key. Without one, each worker uses its own AWS role.",
            changeable=True, secret=True, check=matching("the access key id", _KEY, _KEY_ADVICE),
        ),
        Option(
            "secret_access_key", str, "Secret access key", "The AWS key's secret.",
            changeable=True, secret=True, check=matching("the secret key", _KEY, _KEY_ADVICE),
        ),
    ),
    build=lambda _, **given: sqs_target(**given),
    sender="outbox.endpoints.sqs.sender:SqsSender",
    requires=("boto3", "celery-mongo-outbox[sqs]"),
)  # fmt: skip

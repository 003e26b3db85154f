"""The fields of an SQS endpoint, and how its target is built."""

import re

from outbox.endpoints.kinds import Spec, Target
from outbox.endpoints.options import Option, blaming
from outbox.endpoints.urls import check_url_text, parse_webhook_url
from outbox.errors import InvalidInput

_QUEUE_PATH = re.compile(r"(/[\w.-]+)+/[\w-]{1,80}(\.fifo)?", re.ASCII)
_REGION_IN_HOST = re.compile(r"(?:^|\.)sqs(?:-fips)?\.([a-z]+(?:-[a-z]+)+-\d+)\.")
_REGION = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_KEY = re.compile(r"[!-)+-~]{1,256}")  # A key has no spaces, and none of a mask's stars.


def sqs_target(
    queue_url: str,
    *,
    region: str | None = None,
    access_key_id: str | None = None,
    secret_access_key: str | None = None,
) -> Target:
    with blaming("queue_url"):
        shown = {"queueUrl": _check_queue_url(queue_url)}
    with blaming("region"):
        if region:
            shown["region"] = _check("the region", region, _REGION, "like eu-west-1")
        elif not region_in(shown["queueUrl"]):
            raise InvalidInput("the queue URL names no region: give the region, such as eu-west-1")
    if not (access_key_id or secret_access_key):
        return Target(shown, dict(shown))
    advice = "as AWS issued it; give both keys, or neither to use the worker's own AWS role"
    with blaming("access_key_id"):
        shown["accessKeyId"] = _check("the access key id", access_key_id, _KEY, advice)
    with blaming("secret_access_key"):
        secret = _check("the secret access key", secret_access_key, _KEY, advice)
    return Target(shown, shown | {"secretAccessKey": secret})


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


def _check(what: str, value: object, pattern: re.Pattern[str], advice: str) -> str:
    if not isinstance(value, str) or not pattern.fullmatch(value.strip()):
        raise InvalidInput(f"{what} is missing or not valid: write it {advice}")
    return value.strip()


SQS = Spec(
    "an Amazon SQS queue",
    lambda shown: f"SQS queue {shown['queueUrl']}",
    (
        Option(
            "queue_url", str, "Queue URL", "The queue's URL. A FIFO queue's ends in .fifo.",
            required=True, changeable=True,
        ),
        Option("region", str, "Region", "The AWS region, if the URL names none.", changeable=True),
        Option(
            "access_key_id", str, "Access key id",
            "An AWS key. Without one, each worker uses its own AWS role.",
            changeable=True, secret=True,
        ),
        Option(
            "secret_access_key", str, "Secret access key", "The AWS key's secret.",
            changeable=True, secret=True,
        ),
    ),
    lambda _, **given: sqs_target(**given),
    sender="outbox.endpoints.sqs.sender:SqsSender",
    requires=("boto3", "celery-mongo-outbox[sqs]"),
)  # fmt: skip

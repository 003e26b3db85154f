"""Sends one event to one SQS queue, once."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError

from outbox.endpoints.cache import EndpointCache
from outbox.endpoints.faults import is_our_shortage, unopened
from outbox.endpoints.kinds import open_target
from outbox.endpoints.redaction import Redactor
from outbox.endpoints.sqs.messages import build_message
from outbox.endpoints.sqs.spec import region_in
from outbox.errors import InvalidEvent
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings

MAX_THREADS_PER_ENDPOINT = 50
MAX_CLIENTS = 100


class _Queue:
    """One endpoint's client. It has threads of its own, so a silent queue delays no other."""

    def __init__(self, endpoint: Endpoint, box: SecretBox, default_timeout: float) -> None:
        self._target = open_target(endpoint, box).secret
        self._thread_count = min(endpoint.max_concurrency, MAX_THREADS_PER_ENDPOINT)
        self._lock = threading.Lock()
        self._client: Any = None
        self.url: str = self._target["queueUrl"]
        self.timeout = endpoint.timeout or default_timeout
        self.redact = Redactor([self._target.get("secretAccessKey", "")])
        # The threads end by themselves once the cache has dropped this object.
        self.threads = ThreadPoolExecutor(self._thread_count, "outbox-sqs")

    def send(self, message: dict[str, Any]) -> None:
        with self._lock:
            client = self._client = self._client or self._create_client()
        try:
            client.send_message(**message)
        except NoCredentialsError:
            self._client = None  # A client looks for credentials only when it is created.
            raise

    def _create_client(self) -> Any:
        address = urlsplit(self.url)
        return boto3.Session().client(
            "sqs",
            endpoint_url=f"{address.scheme}://{address.netloc}",
            region_name=self._target.get("region") or region_in(self.url),
            aws_access_key_id=self._target.get("accessKeyId"),
            aws_secret_access_key=self._target.get("secretAccessKey"),
            config=Config(
                connect_timeout=self.timeout,
                read_timeout=self.timeout,
                max_pool_connections=self._thread_count,
                retries={"total_max_attempts": 1},  # The outbox retries, and records each attempt.
            ),
        )


class SqsSender:
    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._queues = EndpointCache(
            lambda endpoint: _Queue(endpoint, box, settings.request_timeout), MAX_CLIENTS
        )
        # At DEBUG, botocore logs payloads and session tokens.
        if (library_log := logging.getLogger("botocore")).level == logging.NOTSET:
            library_log.setLevel(logging.WARNING)

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        try:
            queue = self._queues.get(endpoint)
        except Exception as error:
            return unopened(error)
        timeout = asyncio.timeout(queue.timeout)
        try:
            work = queue.threads.submit(queue.send, build_message(queue.url, event))
            async with timeout:
                await asyncio.wrap_future(work)
        except InvalidEvent as error:
            return Reply(Outcome.REJECTED, "SQS cannot carry this event", str(error))
        except Exception as error:
            if not timeout.expired():
                return _failure(error, queue.redact)
            if work.cancel():
                return Reply(Outcome.UNAVAILABLE, "no connection to SQS came free")
            return Reply(Outcome.FAILED, f"timed out after {queue.timeout:g}s")
        return Reply(Outcome.SUCCEEDED, "queued")

    async def close(self) -> None:
        """Nothing is buffered, and a request in flight ends by its own timeout."""


def _failure(error: Exception, redact: Redactor) -> Reply:
    if is_our_shortage(error):
        return Reply(Outcome.UNAVAILABLE, "the worker is out of open files or memory")
    if isinstance(error, NoCredentialsError):
        advice = "give the endpoint an access key, or the worker an AWS role"
        return Reply(Outcome.FAILED, "the worker has no AWS credentials", advice)
    if not isinstance(error, ClientError):
        detail = redact(f"{type(error).__name__}: {error}")
        return Reply(Outcome.FAILED, "SQS could not be reached", detail)
    code, text = (str(error.response["Error"].get(part, "")) for part in ("Code", "Message"))
    # A wrong signature's error goes on to quote the request, with its session token.
    detail = redact(f"{code}: {text}".splitlines()[0])
    # SQS has no code of its own for a message over the queue's MaximumMessageSize.
    if code == "InvalidMessageContents" or "must be shorter than" in text:
        return Reply(Outcome.REJECTED, "SQS cannot carry this event", detail)
    return Reply(Outcome.FAILED, "SQS did not take the message", detail)

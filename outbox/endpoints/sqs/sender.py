"""Sends one event to one SQS queue, once."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError

from outbox.endpoints.clients import Client, ClientSender
from outbox.endpoints.kinds import Target
from outbox.endpoints.redaction import Redactor
from outbox.endpoints.sqs.messages import build_message
from outbox.endpoints.sqs.spec import region_in
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings

MAX_THREADS_PER_ENDPOINT = 50


class _Queue(Client):
    destination = "SQS"

    def __init__(self, endpoint: Endpoint, target: Target, settings: Settings) -> None:
        super().__init__(endpoint, target, settings)
        self._target = target.secret
        self._url: str = target.secret["queueUrl"]
        self._thread_count = min(endpoint.max_concurrency, MAX_THREADS_PER_ENDPOINT)
        self._threads = ThreadPoolExecutor(self._thread_count, "outbox-sqs")
        self._lock = threading.Lock()
        self._client: Any = None
        # At DEBUG, botocore logs payloads and session tokens.
        if (library_log := logging.getLogger("botocore")).level == logging.NOTSET:
            library_log.setLevel(logging.WARNING)

    async def send(self, event: Event) -> Reply:
        message = build_message(self._url, event)
        return await self.on_thread(self._threads, partial(self._send, message))

    def failure(self, error: Exception, event: Event) -> Reply:
        redact = Redactor([self._target.get("secretAccessKey", "")])
        if isinstance(error, NoCredentialsError):
            self._client = None  # A client looks for credentials only when it is created.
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

    async def close(self) -> None:
        self._threads.shutdown(wait=False)  # A request in flight ends by its own timeout.

    def _send(self, message: dict[str, Any]) -> Reply:
        with self._lock:
            client = self._client = self._client or self._create_client()
        client.send_message(**message)
        return Reply(Outcome.SUCCEEDED, "queued")

    def _create_client(self) -> Any:
        address = urlsplit(self._url)
        return boto3.Session().client(
            "sqs",
            endpoint_url=f"{address.scheme}://{address.netloc}",
            region_name=self._target.get("region") or region_in(self._url),
            aws_access_key_id=self._target.get("accessKeyId"),
            aws_secret_access_key=self._target.get("secretAccessKey"),
            config=Config(
                connect_timeout=self.timeout,
                read_timeout=self.timeout,
                max_pool_connections=self._thread_count,
                retries={"total_max_attempts": 1},  # The outbox retries, and records each attempt.
            ),
        )


class SqsSender(ClientSender):
    client_class = _Queue

"""What the senders to brokers, Kafka and SQS share: each endpoint's client, kept while in use."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import ClassVar

from outbox.endpoints.faults import OUT_OF_RESOURCES, cannot_open_secrets, is_out_of_resources
from outbox.endpoints.kinds import Target, open_target
from outbox.errors import InvalidEvent
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings


class Client(ABC):
    """Sends to one revision of one endpoint. It is made and used on the event loop."""

    destination: ClassVar[str]  # for errors, such as "the broker"
    idle_seconds: ClassVar[float] = 60.0

    def __init__(self, endpoint: Endpoint, target: Target, settings: Settings) -> None:
        self.timeout = endpoint.timeout or settings.request_timeout
        self.in_flight = 0
        self.idle_timer: asyncio.TimerHandle | None = None

    @abstractmethod
    async def send(self, event: Event) -> Reply:
        """Raise InvalidEvent if the destination can never carry the event."""

    @abstractmethod
    def failure(self, error: Exception, event: Event) -> Reply:
        """Say what any other error of `send` means."""

    @abstractmethod
    async def close(self) -> None: ...

    def is_broken(self) -> bool:
        """Whether a new client must take its place."""
        return False

    def timed_out(self, cause: str = "") -> Reply:
        return Reply(Outcome.FAILED, f"timed out after {self.timeout:g}s", cause)

    async def on_thread(self, threads: ThreadPoolExecutor, send: Callable[[], Reply]) -> Reply:
        """Each client has threads of its own, so a silent destination delays no other."""
        work = threads.submit(send)
        try:
            async with asyncio.timeout(self.timeout) as timeout:
                return await asyncio.wrap_future(work)
        except TimeoutError:
            if not timeout.expired():
                raise
        if work.cancel():
            return Reply(Outcome.UNAVAILABLE, f"no connection to {self.destination} came free")
        return self.timed_out()


class ClientSender:
    """A `Sender` for the kind whose clients are of `client_class`."""

    client_class: ClassVar[type[Client]]

    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._settings, self._box = settings, box
        self._clients: dict[tuple[str, int], Client] = {}  # by the endpoint's id and revision
        self._closing: set[asyncio.Task[None]] = set()

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        key = (endpoint.id, endpoint.revision)
        if key in self._clients and self._clients[key].is_broken():
            self._retire(key)
        if (client := self._clients.get(key)) is None:
            try:
                target = open_target(endpoint, self._box)
                client = self._clients[key] = self.client_class(endpoint, target, self._settings)
            except Exception as error:
                return cannot_open_secrets(error)
        client.in_flight += 1
        if client.idle_timer:
            client.idle_timer.cancel()
        try:
            return await client.send(event)
        except InvalidEvent as error:
            summary = f"{client.destination} cannot carry this event"
            return Reply(Outcome.REJECTED, summary, str(error))
        except Exception as error:
            is_ours = is_out_of_resources(error) or is_out_of_resources(error.__context__)
            return OUT_OF_RESOURCES if is_ours else client.failure(error, event)
        finally:
            client.in_flight -= 1
            if not client.in_flight and self._clients.get(key) is client:
                loop = asyncio.get_running_loop()
                client.idle_timer = loop.call_later(client.idle_seconds, self._retire, key)

    async def close(self) -> None:
        for key in list(self._clients):
            self._retire(key)
        if self._closing:
            await asyncio.wait(self._closing, timeout=self._settings.broker_timeout)

    def _retire(self, key: tuple[str, int]) -> None:
        client = self._clients.pop(key)
        if client.idle_timer:
            client.idle_timer.cancel()
        self._closing.add(task := asyncio.create_task(client.close()))
        task.add_done_callback(self._closing.discard)

"""How many of a worker's slots and bytes are free."""

import asyncio
from collections import Counter

from outbox.model.job import Job
from outbox.settings import Settings


class Room:
    """A job holds its slots, the bytes of its payload, and those of its transform's output."""

    def __init__(self, settings: Settings) -> None:
        self._slots = self._free_slots = settings.worker_slots
        self._bytes = self._free_bytes = settings.worker_bytes
        self._output: Counter[str] = Counter()  # These are bytes, by endpoint id.
        self._freed = asyncio.Event()

    def free_slots(self) -> int:
        return min(self._free_slots, self._free_bytes * self._slots // self._bytes)

    def take(self, job: Job) -> None:
        self._free_slots -= job.slots
        self._free_bytes -= job.run.size

    def take_output(self, job: Job, size: int) -> None:
        if size:
            job.output_size = size
            self._output[job.run.endpoint_id] += size
            self._free_bytes -= size

    def give_back(self, job: Job) -> None:
        self._free_slots += job.slots
        self._free_bytes += job.run.size + job.output_size
        if job.output_size:
            self._output[job.run.endpoint_id] -= job.output_size
            if not self._output[job.run.endpoint_id]:
                del self._output[job.run.endpoint_id]
        self._freed.set()

    def may_render(self, endpoint_id: str) -> bool:
        """An endpoint's output may grow until it equals what is free, so others still find room."""
        return not self._output or self._output[endpoint_id] <= self._free_bytes

    async def wait_to_render(self, endpoint_id: str) -> None:
        while not self.may_render(endpoint_id):
            self._freed.clear()
            await self._freed.wait()

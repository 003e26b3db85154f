"""Reads a request's JSON within limits. Each event's `payload` becomes the text to send."""

import codecs
from itertools import islice
from typing import Any

from outbox.errors import InvalidInput, TooLarge
from outbox.model.json_reader import JsonReader
from outbox.publishing import MAX_BATCH

MAX_BODY = 512 * 1024
# Only values outside payloads count. A full batch with every header has about 75,000.
MAX_VALUES = 100_000


def read_json(body: bytes, max_payload: int = MAX_BODY) -> Any:
    reader = _BodyReader(body.removeprefix(codecs.BOM_UTF8), max_payload)
    try:
        value = reader.fields()
        reader.expect_end("send one value")
    except InvalidInput as error:
        raise type(error)(f"the body, line {reader.line}: {error}") from None
    return value


class _BodyReader(JsonReader):
    def __init__(self, body: bytes, max_payload: int) -> None:
        super().__init__(body)
        self._max_payload = max_payload
        self._values = 0

    def fields(self, *, in_batch: bool = False) -> Any:
        if self.peek() != "{":
            return self._counted_value()
        return {name: self._field(name, in_batch) for name in self.names()}

    def _field(self, name: str, in_batch: bool) -> Any:
        if name == "payload":
            return self.payload(self._max_payload)
        if name != "events" or in_batch or self.peek() != "[":
            return self._counted_value()
        events = [self.fields(in_batch=True) for _ in islice(self.items(), MAX_BATCH + 1)]
        if len(events) > MAX_BATCH:
            raise TooLarge(f"the batch is over the limit of {MAX_BATCH:,} events: split it")
        return events

    def _counted_value(self) -> Any:
        waiting = [found := self.value(MAX_BODY)]
        while waiting:
            self._values += 1
            if isinstance(value := waiting.pop(), list | dict):
                waiting += value.values() if isinstance(value, dict) else value
        if self._values > MAX_VALUES:
            raise TooLarge(f"it has over {MAX_VALUES:,} values besides payloads, the limit")
        return found

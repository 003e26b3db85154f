"""Steps through JSON field by field, so that an event's payload keeps the text that was sent.

Parsing and writing it again would turn 19.90 into 19.9, and break a signature made over it. The
`json` module checks every value. msgspec could cut out a value's text too, but it lets a repeated
field pass, and refuses the half of an emoji that JavaScript writes when it cuts a string.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from outbox.errors import InvalidInput, TooLarge

_SPACE = re.compile(r"[ \t\r\n]*")
_WITHIN_CHARACTER = bytes(range(0x80, 0xC0))
_FIRST_WINDOW = 4096
# The parser reports a cut literal or escape, such as a surrogate pair, where it starts.
_LONGEST_TOKEN = 12


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidInput(f"{name} is not JSON: write null, or put it in quotes")


_parse = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode
# This one builds no number, so that a payload's may have any length.
_check = json.JSONDecoder(
    parse_constant=_refuse_constant, parse_int=len, parse_float=len
).raw_decode


class JsonReader:
    """Reads UTF-8. When it raises InvalidInput, `line` is where the fault stands."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        # Latin-1 has one character for each byte. One emoji would make real text four times larger.
        self._text = data.decode("latin-1")
        self._at = self._counted_to = 0
        self._line = 1

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def peek(self, blank: re.Pattern[str] = _SPACE) -> str:
        """Skip what is blank, and return the next character, or "" at the end."""
        if match := blank.match(self._text, self._at):
            self._at = match.end()
        return self._text[self._at : self._at + 1]

    def items(self, opener: str = "[", closer: str = "]") -> Iterator[None]:
        """Stop in front of each item of a list, for the caller to read it."""
        self._expect(opener)
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",", f"',' or {closer!r}")
                if self.peek() == closer:
                    raise InvalidInput(f"this is not JSON: it allows no comma before {closer!r}")
        self._at += 1

    def names(self) -> Iterator[str]:
        """Yield each name of an object, for the caller to read its value."""
        seen = set()
        for _ in self.items("{", "}"):
            if self.peek() != '"':
                self.unexpected("the name of a field, in double quotes")
            if (name := self.value()) in seen:
                raise InvalidInput(f"{name!r:.100} is given twice: keep one")
            seen.add(name)
            self._expect(":")
            yield name

    def value(self, limit: int | None = None) -> Any:
        text = self.text(limit)
        try:
            return text[1:-1] if text[0] == '"' and "\\" not in text else _parse(text)[0]
        except ValueError:
            raise InvalidInput("a number has too many digits: send it as text") from None

    def payload(self, limit: int | None = None) -> str | None:
        """Return a string's content, None for null, and the text of any other value."""
        fix = "send a reference to the data, or raise OUTBOX_MAX_PAYLOAD"
        return self.value() if self.peek() in ('"', "n") else self.text(limit, fix)

    def text(self, limit: int | None = None, fix: str = "send less") -> str:
        """Check the next value and return its text. `limit` is for a list or an object.

        Parsed JSON can take twenty times the memory of its text, so no more than that is parsed.
        """
        is_nested, start = self.peek() in ("[", "{"), self._at
        try:
            if limit is None or not is_nested or len(self._text) - start <= limit:
                self._at = _check(self._text, start)[1]
            elif not self._pass_within(limit):
                raise TooLarge(f"a value is over the limit of {limit:,} bytes: {fix}")
            return self._data[start : self._at].decode()
        except json.JSONDecodeError as error:
            self._at = error.pos if error.doc is self._text else start + error.pos
            self._refuse(error.msg.removesuffix(" at").removesuffix(" starting"))
        except UnicodeDecodeError as error:
            self._at = start + error.start
            self._refuse("it is not UTF-8")
        except RecursionError:
            raise TooLarge("this is nested too deeply: stay within a limit of 200 levels") from None

    def expect_end(self, fix: str) -> None:
        if self.peek():
            self._refuse(f"there is more after the JSON value: {fix}")

    def unexpected(self, wanted: str) -> NoReturn:
        """The error quotes one character, since more could be a secret."""
        found = self._data[self._at : self._at + 4].decode(errors="replace")[:1]
        self._refuse(f"expected {wanted}, but found {repr(found) if found else 'the end'}")

    def _expect(self, mark: str, wanted: str = "") -> None:
        if self.peek() != mark:
            self.unexpected(wanted or repr(mark))
        self._at += 1

    def _pass_within(self, limit: int) -> bool:
        """Try ever larger windows, since most values are far smaller than the limit."""
        size = 0
        while size < limit:
            size = min(8 * size or _FIRST_WINDOW, limit)
            try:
                self._at += _check(self._text[self._at : self._at + size])[1]
                return True
            except json.JSONDecodeError as error:
                if error.pos < size - _LONGEST_TOKEN and not error.msg.startswith("Unterminated"):
                    raise
        return False

    def _refuse(self, cause: str) -> NoReturn:
        before = self._data[self._text.rfind("\n", 0, self._at) + 1 : self._at]
        column = len(before.translate(None, _WITHIN_CHARACTER)) + 1
        raise InvalidInput(f"this is not JSON at column {column}: {cause}") from None

"""Links between the pages of a list.

A cursor leads only forwards, so the URL carries the trail of the cursors of the earlier pages.
"""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from outbox.manage.views import Page

NOTHING: Page[Any] = Page((), None)  # What a list shows beside a mistake in its filters.

_FIRST_PAGE = "-"
_LONGEST_TRAIL = 2000  # A trail with more characters loses its oldest cursors.


class Pager(NamedTuple):
    first: str | None
    previous: str | None
    next: str | None


def page_links(found: Page[Any], here: str) -> Pager:
    path, _, rest = here.partition("?")
    query = dict(parse_qsl(rest))
    cursor, trail = query.get("cursor"), [one for one in query.get("trail", "").split(".") if one]

    def link(to: str, earlier: list[str]) -> str:
        while len(".".join(earlier)) > _LONGEST_TRAIL:
            earlier = earlier[1:]
        place = {"cursor": "" if to == _FIRST_PAGE else to, "trail": ".".join(earlier)}
        given = urlencode({name: value for name, value in (query | place).items() if value})
        return f"{path}?{given}".removesuffix("?")

    return Pager(
        first=link(_FIRST_PAGE, []) if cursor and trail != [_FIRST_PAGE] else None,
        previous=link(trail[-1], trail[:-1]) if cursor and trail else None,
        next=found.next_cursor and link(found.next_cursor, [*trail, cursor or _FIRST_PAGE]),
    )

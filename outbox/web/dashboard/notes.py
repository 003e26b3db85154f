"""What the next page says about an action."""

from typing import Literal, NamedTuple

from outbox.web.dashboard.badges import Tone

BulkAction = Literal["replayed", "rerouted", "discarded"]

# Each action has words for the items that it did, and for the items that it skipped.
_WORDS = {
    "replayed": ("Queued to be sent again", "which had nothing to replay or cannot be replayed"),
    "rerouted": ("Queued to be routed again", "which no binding matches or which cannot be sent"),
    "discarded": ("Discarded", "which block an ordering key or are being replayed"),
}


class Note(NamedTuple):
    text: str
    tone: Tone = "good"
    only_while: str | None = None  # The page of an endpoint in another state would contradict it.


SAVED = Note("The changes are saved.")
UNCHANGED = Note("You changed nothing, so nothing was saved.")


def tally(action: BulkAction, count: int, skipped: int = 0, *, out_of_time: bool = False) -> Note:
    done, why = _WORDS[action]
    text = f"{done}: {count:,}." if count else "Nothing was changed."
    if skipped:
        text += f" Skipped: {skipped:,}, {why}."
    if out_of_time:
        text += " Time ran out: do it once more for any that remain."
    return Note(text, "info" if count and not (skipped or out_of_time) else "warn")

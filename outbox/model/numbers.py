"""The one check of a number that a caller gives."""

from outbox.errors import InvalidInput


def whole_number(what: str, value: object, least: float, most: float) -> int:
    if type(value) is not int or not least <= value <= most:
        raise InvalidInput(
            f"{what} must be a whole number from {least:,} to {most:,}, not {value!r:.40}"
        )
    return value

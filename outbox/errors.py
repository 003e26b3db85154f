"""Every error that the library raises on purpose. Each message names the cause and the fix."""


class OutboxError(Exception):
    """The root of the library's errors."""


class ConfigurationError(OutboxError):
    """A setting, a handler or the deployment is set up in a way that cannot work."""


class FormatError(ConfigurationError):
    """The database was written by a newer release."""


class NotMigrated(ConfigurationError):
    """The database still has the format of an older release."""


class InvalidInput(OutboxError, ValueError):
    """An argument is not acceptable. Nothing was written."""


class InvalidEvent(InvalidInput):
    """An event cannot be sent as it is. The message names the field."""


class TooLarge(InvalidEvent):
    """A size is over its limit. The message names the limit."""


class BadSignature(OutboxError):
    """The request is not proven to come from the sender. It had no effect."""


class NotFound(OutboxError, LookupError):
    """The named thing does not exist, or belongs to another tenant."""


class Conflict(OutboxError):
    """The thing exists already, or is in a state that rules the operation out."""


class Unauthorized(OutboxError):
    """The token is missing, unknown, revoked or expired."""


class Forbidden(OutboxError):
    """Only the administrator may do this."""


class RateLimited(OutboxError):
    """A tenant publishes faster than its limit. It may try again in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after

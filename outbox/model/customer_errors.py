"""The error of an attempt in a customer's words, which name no setting, worker or Python class."""

from outbox.model import delivery

NO_TOKEN = "no OAuth2 token: "
NO_PUBLIC_ADDRESS = "the URL's host name was not found in the DNS, or its address is not public"
OUR_FAULT = "we could not send it, and the fault is not your server's"

# These speak only of the customer's own server or consumer, or of a transform.
_CLEAR_ALREADY = (
    *("HTTP ", "timed out", "the token URL gave none", "TLS certificate refused"),
    *("the consumer returned it", "no ack came"),
    *(delivery.ENDPOINT_DELETED, delivery.TRANSFORM_FAILED),
)
_BY_START = {
    "cannot connect": "we could not connect to your server: check its address and its firewall",
    NO_PUBLIC_ADDRESS: NO_PUBLIC_ADDRESS,
    "erased": "erased",
    "the receiver demands a client certificate": "your server demands a client certificate",
    "TLS failed": "we could not agree with your server on a secure connection",
    "the connection closed": "your server closed the connection without an answer",
    "the answer is not valid HTTP": "your server's answer is not valid HTTP",
    "the proxy answered": "we could not reach your server",
    "the request failed": "the request to your server failed",
    delivery.CANCELLED: "cancelled",
    delivery.EXPIRED: "it expired before it could be delivered",
}


def without_internal_names(error: str) -> str:
    """If the two causes differed, a customer could test which names the deployment's DNS knows."""
    cause = error.removeprefix(NO_TOKEN)
    if cause.startswith(("the host name did not resolve", "address refused")):
        return error.removesuffix(cause) + NO_PUBLIC_ADDRESS
    return error


def for_customer(error: str) -> str:
    """An error that is not listed here is never shown, since it may tell of the deployment."""
    if error.startswith(NO_TOKEN):
        return NO_TOKEN + for_customer(error.removeprefix(NO_TOKEN))
    if error.startswith(_CLEAR_ALREADY):
        return error.removesuffix(" (see OUTBOX_CA_FILE)")
    return next((text for start, text in _BY_START.items() if error.startswith(start)), OUR_FAULT)

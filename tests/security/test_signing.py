import base64
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from outbox.errors import InvalidInput
from outbox.security.signing import check_secret, generate_secret, make_signer, receiver_key


def encoded(size):
    return base64.b64encode(bytes(range(size))).decode()


@pytest.mark.parametrize("size", [16, 24, 32, 65, 128])
def test_a_secret_signs_as_standardwebhooks_does_also_without_padding(size):
    given = "whsec_" + encoded(size).rstrip("=")
    expected = Webhook(given).sign("id", datetime.fromtimestamp(1_700_000_000, UTC), b"\xff")
    assert make_signer(check_secret(given), "endpoint")("id", 1_700_000_000, b"\xff") == expected


@pytest.mark.parametrize(
    "secret",
    [
        "hunter2",
        "whsec_not base64 at all, but long enough",
        "whsec_" + "é" * 32,
        "whsec_" + encoded(15),
        "whsec_" + encoded(129),
        "whsk_" + encoded(64),
        "whpk_" + encoded(32),
    ],
)
def test_a_bad_secret_is_refused_without_being_quoted(secret):
    with pytest.raises(InvalidInput) as caught:
        check_secret(secret)
    assert secret[-7:] not in str(caught.value)


def test_made_secrets_differ_and_a_receiver_never_gets_a_private_key():
    assert generate_secret() != generate_secret()
    assert receiver_key(check_secret(generate_secret("ed25519"))).startswith("whpk_")

import pytest

from outbox.errors import ConfigurationError, FormatError
from outbox.security import SecretBox
from outbox.settings import Settings

OLD, NEW = "o" * 32, "n" * 32
SECRET = {"url": "https://user:hunter2@example.com/é"}


def test_sealing_hides_the_secret_and_never_repeats():
    box = SecretBox(OLD)
    first, second = box.seal("a", SECRET), box.seal("a", SECRET)
    assert first != second
    assert b"hunter2" not in first
    assert box.open("a", first) == box.open("a", second) == SECRET


def test_the_first_format_stays_readable():
    sealed = bytes.fromhex(
        "0129b862d77c29c519895bc945efb45e7c43d5e00206da1c77c9a5fa17b282ce58a8db5c58b66363795815e1"
    )
    assert SecretBox(OLD).open("a", sealed) == {"a": 1}


def test_the_key_can_be_rotated():
    sealed = SecretBox(OLD).seal("a", SECRET)
    with pytest.raises(ConfigurationError, match="OUTBOX_OLD_SECRET_KEYS"):
        SecretBox(NEW).open("a", sealed)
    both = SecretBox.from_settings(Settings(secret_key=NEW, old_secret_keys=OLD))
    resealed = both.seal("a", both.open("a", sealed))
    assert (both.is_current(sealed), both.is_current(resealed)) == (False, True)
    assert SecretBox(NEW).open("a", resealed) == SECRET


def test_a_missing_key_is_an_error_only_on_use():
    box = SecretBox.from_settings(Settings())
    with pytest.raises(ConfigurationError, match="OUTBOX_SECRET_KEY is not set"):
        box.seal("a", SECRET)
    with pytest.raises(ConfigurationError, match="OUTBOX_SECRET_KEY is not set"):
        box.open("a", SecretBox(OLD).seal("a", SECRET))


def test_nothing_changed_cut_or_moved_opens():
    box = SecretBox(OLD)
    sealed = box.seal("a", SECRET)
    with pytest.raises(ConfigurationError, match="another endpoint"):
        box.open("b", sealed)
    with pytest.raises(FormatError, match="upgrade"):
        box.open("a", b"\x03" + sealed[1:])
    for at, byte in enumerate(sealed):
        for damaged in (sealed[:at], sealed[:at] + bytes([byte ^ 1]) + sealed[at + 1 :]):
            with pytest.raises(ConfigurationError):
                box.open("a", damaged)


def test_a_box_knows_by_the_keys_id_what_it_can_open():
    old, both = SecretBox("a" * 32), SecretBox("b" * 32, ["a" * 32])
    sealed = both.seal("id", {"a": 1})
    assert (old.can_open(sealed), both.can_open(old.seal("id", {}))) == (False, True)
    assert both.key_ids - old.key_ids == {SecretBox.key_id_of(sealed)}
    assert (both.open("id", sealed), both.is_current(sealed)) == ({"a": 1}, True)

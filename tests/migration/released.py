"""Databases as releases stored them, made by `record.py`. Never regenerate one: migrate instead."""

import base64
import functools
import hashlib
import io
import re
import subprocess
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from bson import json_util
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tests.support.stack import ROOT

COMMITS = {"0.1": "9ca548e", "0.2": "48d47fc"}
KEY = "a key for the tests and for nothing else"
SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes of test secret!").decode()
SLACK_PATH = "/services/T0001/a8Xk2LmQ9zPw4RtY7uBn3CvE"
# A sample is loaded as if it were this old, so its claims have expired and its retries are due.
AGE = timedelta(hours=1)
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00")
_JSON = json_util.JSONOptions(tz_aware=True)


RELEASES = sorted(path.stem.partition("_")[2] for path in Path(__file__).parent.glob("*.jsonl"))


def sample_path(release):
    return Path(__file__).with_name(f"release_{release}.jsonl")


def load(db, release, age=AGE, **addresses):
    """Store a sample with its indexes, and return its tokens by name.

    Its endpoints get the test's own `receiver`, `broker`, `sqs`, or `kafka` and `topic`. The
    default is the discard port of this machine.
    """
    lines = sample_path(release).read_text().splitlines()
    about, *entries = (json_util.loads(line, json_options=_JSON) for line in lines)
    shift = datetime.now(UTC) - age - about["at"]
    moves = {
        about["receiver"]: addresses.get("receiver", "http://127.0.0.1:9"),
        about["broker"]: addresses.get("broker", "redis://127.0.0.1:9/0"),
        "http://127.0.0.1:9/1/q": addresses.get("sqs", "http://127.0.0.1:9/1/q"),
        '"127.0.0.1:9"': f'"{addresses.get("kafka", "127.0.0.1:9")}"',
        "sample-topic": addresses.get("topic", "sample-topic"),
    }
    for name in dict.fromkeys(entry["collection"] for entry in entries):
        own = [entry for entry in entries if entry["collection"] == name]
        documents = [_shifted(entry["document"], shift) for entry in own if "document" in entry]
        for document in documents:
            if "sealed" in document:
                _move(document, moves)
        db.command("createIndexes", name, indexes=[one["index"] for one in own if "index" in one])
        if documents:
            db[name].insert_many(documents)
    return about["tokens"]


def source_of(release, folder):
    """Unpack a release's code, for a PYTHONPATH."""
    argv = ["git", "archive", COMMITS[release], "outbox", "tasks", "recovery"]
    archive = subprocess.run(argv, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit of release {release}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def _shifted(value, shift):
    if isinstance(value, dict):
        return {name: _shifted(one, shift) for name, one in value.items()}
    if isinstance(value, str):  # An enqueued task has its `eta` inside the payload.
        return _TIME.sub(lambda at: (datetime.fromisoformat(at[0]) + shift).isoformat(), value)
    return value + shift if isinstance(value, datetime) else value


def _move(endpoint, moves):
    """Change the addresses and nothing else: the version byte and the key's id stay."""

    def moved(text):
        return functools.reduce(lambda text, move: text.replace(*move), moves.items(), text)

    header, nonce, rest = endpoint["sealed"][:9], endpoint["sealed"][9:21], endpoint["sealed"][21:]
    bound_to = header + endpoint["_id"].encode()
    text = moved(_cipher().decrypt(nonce, rest, bound_to).decode())
    endpoint["sealed"] = header + nonce + _cipher().encrypt(nonce, text.encode(), bound_to)
    for field in endpoint.keys() & {"target", "options"}:
        endpoint[field] = json_util.loads(moved(json_util.dumps(endpoint[field])))


@functools.cache
def _cipher():
    salt = b"celery-mongo-outbox sealed 1"
    return AESGCM(hashlib.scrypt(KEY.encode(), salt=salt, n=16384, r=8, p=1, dklen=32))

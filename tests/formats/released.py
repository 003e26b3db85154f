"""Databases as released versions stored them. Never regenerate a file: migrate instead."""

from pathlib import Path

from bson import json_util

KEY = "a key for the tests and for nothing else"


def load_version_1(db):
    for line in Path(__file__).with_name("version_1.jsonl").read_text().splitlines():
        entry = json_util.loads(line)
        db[entry["collection"]].insert_one(entry["document"])

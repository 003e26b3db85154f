from outbox.publishing.documents import draft_all
from outbox.publishing.steps import run


def publish_and_spot_duplicates(outbox, events):
    """Say of each event whether it was stored already, as the HTTP API learns from the writer."""
    drafts = draft_all(events, outbox._tenant, outbox._max_payload)
    new = run(outbox._writer.write(drafts, None))
    return [position not in new for position in range(len(drafts))]

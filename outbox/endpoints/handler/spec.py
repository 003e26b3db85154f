"""The kind `handler`. Code declares it with `@handler`, and the worker calls it itself."""

from outbox.endpoints.kinds import Spec

HANDLER = Spec(
    summary="a Python function",
    describe=lambda shown: "Transactional handler" if shown.get("transactional") else "Handler",
)

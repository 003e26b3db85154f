"""One receiver that takes 200 ms, at the default cap, with and without batches."""

from benchmarks import data, measures

_DELAY_MS = 200


def to_a_slow_receiver(site, size, *, share=1, **options):
    data.add_endpoints_with(site.admin(), site, 1, delay_ms=_DELAY_MS, **options)
    site.start()
    return measures.throughput(site, data.events(round(size.events * share)), size.limit)

"""The former home of `webhook_target`, until the benchmarks import it from the new one."""

from outbox.endpoints.webhook.spec import webhook_target as webhook_target

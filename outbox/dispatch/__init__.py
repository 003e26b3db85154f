"""What a poller does: route events, claim due deliveries, settle outcomes, keep house."""

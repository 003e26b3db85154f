"""What the leader does: route events, claim due deliveries, settle outcomes, keep house."""

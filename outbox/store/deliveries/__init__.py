"""Deliveries and their attempts: their states, and finding them."""

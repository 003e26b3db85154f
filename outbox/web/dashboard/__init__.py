"""The dashboard and the portal: pages that are rendered on the server. See docs/dashboard.md."""

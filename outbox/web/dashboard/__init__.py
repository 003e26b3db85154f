"""The dashboard and the portal: pages that are rendered on the server.

See docs/guides/dashboard.md.
"""

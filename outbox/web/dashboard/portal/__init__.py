"""The customer portal: one tenant's pages under /portal. See docs/guides/portal.md."""

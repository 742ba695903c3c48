"""A run as one page, and the dashboard that serves such pages. Both only read."""

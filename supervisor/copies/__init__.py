"""Private copies of a workspace: making one, running in it, and applying its work."""

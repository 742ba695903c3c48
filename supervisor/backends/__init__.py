"""Starting commands under guard. The other side of this is `sandbox/`."""

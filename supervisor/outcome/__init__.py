"""Journal in, outcome and reasons out. Nothing here touches a disk or a clock."""

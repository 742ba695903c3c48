"""What the user declared as done, and running its checks (docs/contract.md)."""

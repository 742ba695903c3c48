"""One run, in a process of its own. `order.py` states its steps."""

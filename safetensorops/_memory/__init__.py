"""Which bytes a tensor covers, the ways to reach them, and notes on their state."""

"""The token cache, and the order in which it is read."""

"""Sources, the token cache and the order of rows."""

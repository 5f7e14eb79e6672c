"""The CPU kernel for the built-in networks."""

"""The default route, which records a step as it runs."""

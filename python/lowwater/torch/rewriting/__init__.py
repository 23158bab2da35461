"""Rewrites of a trace: slices and fusion."""

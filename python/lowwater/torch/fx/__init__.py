"""Segments an fx graph."""

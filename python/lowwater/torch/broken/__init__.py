"""Keeps one budget over a step that Dynamo cuts into several graphs."""

"""Turns a trace into the planner's graph, with costs and measured workspaces."""

"""Turns a graph from Dynamo into traces of eager's kernel calls."""

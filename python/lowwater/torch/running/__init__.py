"""Runs a checked schedule on real tensors, as part of autograd."""

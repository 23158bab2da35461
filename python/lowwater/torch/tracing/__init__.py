"""The route of `compile=True`, which traces a step with Dynamo."""

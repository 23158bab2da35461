"""`total=`: one figure for the weights, gradients, optimizer state and step of a job."""

"""What is known of kernels and devices: costs, quirks, and how to run a traced call."""

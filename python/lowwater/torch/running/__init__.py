"""What running calls takes: random draws, measuring, and care of the heap."""

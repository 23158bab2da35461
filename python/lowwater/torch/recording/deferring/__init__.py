"""Wide results that are made only piece by piece."""

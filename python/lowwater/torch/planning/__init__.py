"""From a step to a checked plan: budgets, graphs and the search."""

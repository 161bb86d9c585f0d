"""The caller's side of a call: routes, retries, breakers, budgets and detached calls."""

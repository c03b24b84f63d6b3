"""From a table of runs to scaling laws, forecasts and compute multipliers, each with its interval."""

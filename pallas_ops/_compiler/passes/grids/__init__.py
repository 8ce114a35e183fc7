"""Domain decomposition: rewrites a loop over a large state so that each of its points is a row."""

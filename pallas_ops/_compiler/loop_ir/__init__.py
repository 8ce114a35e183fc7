"""The loop representation: a step as a flat list of operations at its real shapes."""

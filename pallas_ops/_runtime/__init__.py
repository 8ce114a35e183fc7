"""What every operator shares: backend choice, tuning tables, transforms and sharding."""

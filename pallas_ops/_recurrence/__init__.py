"""The recurrence engine: runs any elementwise cell around a product with the state."""

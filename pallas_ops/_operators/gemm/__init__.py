"""Matrix products of bfloat16 operands."""

"""Differentiates and maps a loop before it is compiled, which gives further loops."""

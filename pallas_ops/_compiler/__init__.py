"""The loop compiler. docs/architecture.md follows a loop through its folders."""

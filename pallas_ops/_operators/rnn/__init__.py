"""Recurrent layers, which give their steps to the loop compiler as a user would."""

"""The two representations below a row program: the scalar program and the thread program."""

"""The two representations below a row program: a lane's scalars, and a thread's program."""

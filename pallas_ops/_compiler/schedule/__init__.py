"""Plans how a row program uses the GPU's threads, and writes it as a thread program."""

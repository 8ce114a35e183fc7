"""The thread program: a whole kernel as one thread runs it, which every emitter can write."""

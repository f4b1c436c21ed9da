"""Adapting one image: the private copy, the one loop, its step size, guard and precision."""

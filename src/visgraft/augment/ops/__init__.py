"""Ops: each checks its options when made, and turns uniform random numbers into entries of `Params`."""

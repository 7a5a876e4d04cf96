"""`minimize` inside `jit`, `vmap`, `grad`, `jvp` and `scan`."""

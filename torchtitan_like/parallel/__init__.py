"""Where the arithmetic happens: the mesh, each kind of parallelism, and what keeps the run the same on all."""

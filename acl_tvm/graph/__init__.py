"""The graph of TE stages that operators build, and its division into kernels."""

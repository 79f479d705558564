"""Continuous batching over a paged cache.

`request`, `tape`, `pages`, `scheduler` and `buckets` decide what runs, on the host and without JAX. `step` is what the
device runs, `runner` owns its arrays, and `loop` keeps the host one step ahead of it. On a mesh, `ranks` stands in
for the scheduler and `mesh_step` for the step.
"""

"""The engine's half that needs no JAX.

`scheduler` turns `request`s into plans in one of the `buckets`, each `rank` hands out its seats and `pages` to
those that are `waiting`, and `batch` packs a plan for the device.
"""

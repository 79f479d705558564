"""Several devices: the `mesh`, the `placement` of each weight on it, and the `collectives` between them."""

"""`msa tune`."""

import typer


def tune() -> None:
    """Time the sparse decode kernel's splits on this GPU, and save the table that the dispatch policy reads."""
    from msa_jax.progress import progress_bar
    from msa_jax.weights.writing import claimed_file
    from pallas_kernels import tuning
    from pallas_kernels.attention import sweep
    from pallas_kernels.options import Device

    if not Device.default().is_hopper:
        raise ValueError("tune: the kernel that it measures needs a Hopper GPU, and JAX's default device is none")
    tuning.read_table(tuning.table_path())  # a damaged table is reported before the sweep, not after
    times: sweep.Times = {}
    with claimed_file("the table", tuning.table_path()):
        for shape, points in progress_bar(sweep.shapes().items(), desc="Timing", unit=" shapes"):
            times.update(sweep.time_shape(sweep.compile_shape(shape), points))
        sweep.save(ladders := sweep.fit(times), times)
    for geometry, ladder in ladders.items():
        rungs = (f"{splits} splits from {rows} rows" for rows, splits in ladder)
        typer.echo(f"{geometry}: {', '.join(rungs)}")
    worst = max(sweep.losses(times, ladders).values())
    typer.echo(f"At the query lengths not fitted, the choice takes at most {worst:.3f} times the best time.")
    typer.echo(f"Saved to {tuning.table_path()}, with every time in sweep.json beside it.")

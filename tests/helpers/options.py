"""Options for GPUs that are not here."""

import dataclasses

from pallas_kernels.options import Device, Options


def on_a_small_gpu(backend):
    """The default device, with two multiprocessors. It tiles small products as a real one tiles large ones."""
    return Options.for_device(dataclasses.replace(Device.default(), multiprocessors=2), backend)


def on_gpu(capability, backend="triton", *, multiprocessors=132, has_triton=True):
    """It keeps this machine's platform, so that the references around the kernels still run here."""
    device = Device(Device.default().platform, "a GPU", capability, multiprocessors)
    return Options(backend, device, has_triton=has_triton)

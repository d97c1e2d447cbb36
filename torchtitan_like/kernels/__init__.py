"""Kernels of our own, where torch's leave much of a device's speed unused."""

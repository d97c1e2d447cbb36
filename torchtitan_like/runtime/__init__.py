"""Where a run happens: the device, the ranks and their mesh, the file store, and torch's private names."""

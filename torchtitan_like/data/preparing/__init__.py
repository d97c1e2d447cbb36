"""Making a source's tokens once, and keeping them in a cache that is checked. Start at `prepare`."""

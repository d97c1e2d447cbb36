"""Which files a source means, here or behind a URL. Start at `files.list_files`."""

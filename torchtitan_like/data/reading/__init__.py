"""From one file's bytes to its documents, records or ids. Start at `readers`, and for chats at `forms`."""

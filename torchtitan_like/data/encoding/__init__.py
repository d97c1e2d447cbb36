"""From text and chats to token ids. Start at `tokenizer`, and for chats at `chat`."""

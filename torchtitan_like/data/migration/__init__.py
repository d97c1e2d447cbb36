"""How releases 0.1.0 ("first") and 2f84b1c ("second") read data, so that their runs resume with the same batches.

Nothing here may change, least of all its mistakes. The rest of `data/` knows nothing of those releases. It comes here
in four places, each when it meets something that they stored:

    opening     `opener_class`, for a run whose record or state has an earlier edition of the rules; it brings in
                `files`, `recipes`, `chats` and `extension`
    state       `SavedStep.in_current_format`, for a loader's state of an earlier version
    tokenizer   `as_trained`, for weights whose tokenizer has another fingerprint than its files give today
    shards      `prepare`, for a shard that was made without checksums
"""

"""Dropping and changing documents as the config asks. Each file is imported only by a run that needs it.

Dropping works on prepared tokens and gives ranges of a stream to leave out, so another setting tokenises nothing again.

    clean        applies the next three, in this order
    where        a condition on a record's fields
    duplicates   exact copies
    quotes       documents that quote the text that `protected` collects
    overlap      the validation text itself, which every run leaves out
    fim          fill-in-the-middle, while tokenising
"""

"""Sources that are fetched and tokenised as the run goes.

A global shuffle needs the token total, so these have another order. Each epoch shuffles the files and cuts that list
into windows. A window's documents are shuffled and cut into samples, and those are shuffled too.

    file_list    the files that a run began with, and how they have changed
    windows      which files each window has
    source       a window's samples, and what a checkpoint keeps of them
    order        which window has a source's next sample
    cache        room on the disk, and the process that fetches ahead
"""

"""`[job]`."""

from pydantic import NonNegativeInt, PositiveFloat

from torchtitan_like.config.section import Section, UserPath


class Job(Section):
    """Where a run lives and which code it runs."""

    dump_folder: UserPath = "outputs/run"
    """The run's own folder, which gets its config, logs and checkpoints."""
    description: str = ""
    """A note that is stored with the run."""
    imports: list[UserPath] = []
    """Modules or .py files to import first, so that they can register specs and plugins."""
    print_config: bool = False
    """Print the resolved config at the start."""
    sample_tokens: NonNegativeInt = 0
    """When the run has finished, generate and print a sample of this many tokens."""
    snapshot: bool = False
    """Copy the project's source at the first launch, and run every rank and restart from that copy."""
    snapshot_root: UserPath | None = None
    """The project to copy. Unset: the git repository of the working directory, or else that directory."""
    snapshot_folder: UserPath | None = None
    """The folder or fsspec URL under which the copy is kept. Unset: `code` in the dump folder."""
    snapshot_id: str | None = None
    """An id that tells this copy from others in `snapshot_folder`. Unset: the dump folder's path."""
    snapshot_reuse: bool = False
    """Use an existing copy with that id, even if another run made it."""
    snapshot_max_mb: PositiveFloat = 100
    """Refuse to copy more megabytes than this."""

"""`[job]`."""

from torchtitan_like.config.section import Section, UserPath


class Job(Section):
    """Where a run lives and which code it runs."""

    dump_folder: UserPath = "outputs/run"
    """The folder for the resolved config, metrics and checkpoints."""
    description: str = ""
    """A note that is stored with the run."""
    imports: list[UserPath] = []
    """Modules or .py files to import first, so that they can register specs and plugins."""
    print_config: bool = False
    """Print the resolved config at the start."""
    sample_tokens: int = 0
    """Tokens of text to generate and print when the run has finished."""

"""`python -m torchtitan_like COMMAND`."""

from torchtitan_like.cli import run

if __name__ == "__main__":
    run()

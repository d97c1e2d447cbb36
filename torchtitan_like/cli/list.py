"""`list`: what can be named in a config."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config, shipped_configs
from torchtitan_like.config.imports import import_all
from torchtitan_like.errors import ConfigError


def main(arguments: Sequence[str]) -> int:
    parser = Parser("list", overrides=True)
    parser.add_config()
    options = parser.parse(arguments)
    import_all(load_config(options.config, options.overrides).job.imports)

    from torchtitan_like.plugins import provider, registrations
    from torchtitan_like.train_spec import get_train_spec, train_spec_names

    print("Specs (model.name) and their flavors (model.flavor):")
    for name in train_spec_names():
        try:
            flavors = ", ".join(get_train_spec(name).model_args) or "a folder or hub id"
        except ConfigError as error:  # It needs an extra, say.
            flavors = str(error)
        except Exception as error:  # One broken model must not hide the others.
            flavors = f"fails to load: {type(error).__name__}: {error}"
        print(f"  {name:<18} {flavors}")
    print("\nPlugins, and the tables that activate them:")
    for entry in registrations():
        summary = (entry.cls.__doc__ or "").strip().partition("\n")[0]
        print(f"  {entry.cls.name:<18} {entry.needs({}):<16} {summary} ({' '.join(provider(entry.cls))})")
    print("\nShipped configs:")
    for name, path in shipped_configs().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"  {name:<18} {first_line.removeprefix('# ') if first_line.startswith('#') else ''}")
    return 0

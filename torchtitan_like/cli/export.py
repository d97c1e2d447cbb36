"""`export`: write a model that transformers loads."""

import argparse
from collections.abc import Sequence
from functools import partial

from torchtitan_like.cli.generate import add_run
from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.errors import require_extra


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("export")
    add_run(parser, device=False)
    add = parser.add_argument
    add("out", help="a new or empty folder, as a path or URL")
    add(
        "--dtype",
        type=str.lower,
        choices=("float32", "bfloat16", "float16"),
        help="default: float32 for what was trained",
    )
    add("--max-shard-mb", type=positive_int, metavar="N", help="the size of a weights file (default: 5000)")
    add("--with-code", action="store_true", help="carry the model's own code even if transformers has the model")
    add("--gguf", action="store_true", help="write one file for llama.cpp: OUT if it ends in .gguf, or OUT/model.gguf")
    add("--adapter", action="store_true", help="write a LoRA run's adapter, for peft, in place of the merged model")
    add("--base-model", metavar="NAME", help="the base that the adapter names (default: the imported model)")
    add("--push", metavar="REPO", help="also upload to this hub repository, which is created if need be")
    add("--public", action="store_true", help="with --push: the repository is public (default: private)")
    add("--message", metavar="TEXT", help="with --push: the commit's message")
    options = parser.parse(arguments)
    for names, is_allowed, rule in (
        (("public", "message"), options.push is not None, "needs --push"),
        (("base_model",), options.adapter, "needs --adapter"),
        (
            ("dtype", "max_shard_mb", "with_code", "gguf"),
            not options.adapter,
            "is for a whole model, not for --adapter",
        ),
        (("max_shard_mb", "with_code"), not options.gguf, "is not for --gguf"),
        (("push",), not (options.gguf and options.out.lower().endswith(".gguf")), "needs a folder as OUT"),
    ):
        for name in names:
            if getattr(options, name) and not is_allowed:
                parser.error(f"--{name.replace('_', '-')} {rule}")
    return options


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)

    from torchtitan_like.engine.hf_model import open_model
    from torchtitan_like.hub.push import Repository
    from torchtitan_like.tools.export import empty_folder, plan_adapter, plan_model

    if options.gguf:
        require_extra("gguf", "gguf", "--gguf")
        from torchtitan_like.tools.gguf import GgufExport, new_file

    out = new_file(options.out) if options.gguf else empty_folder(options.out)
    trained = open_model(options.run, options.imports)
    if options.gguf:
        write = partial(GgufExport(trained, options.dtype).write, out)
    elif options.adapter:
        write = partial(plan_adapter(trained, options.base_model).write, out, 0)
    else:
        export = plan_model(trained, options.dtype, options.with_code)
        write = partial(export.write, out, (options.max_shard_mb or 5000) * 10**6)
    repository = None if options.push is None else Repository(options.push, options.public)
    write()
    print(f"Exported step {trained.step} to {out}", flush=True)
    if repository:
        folder = out.parent if options.gguf else out
        print(f"Pushed as {repository.upload(folder, options.message or f'Export step {trained.step}')}")
    return 0

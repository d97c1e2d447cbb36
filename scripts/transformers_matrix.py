"""Try each causal or image-text type of `transformers` on each axis, and write a table of docs/transformers.md.

    python scripts/transformers_matrix.py --out DIR [--images] [TYPE[:CHECK,...] ...]

Each type is shrunk and trained for a step in one process, where it must match plain `transformers`, and then on two
ranks, where it must match that. It is also saved as models are published, imported, exported and adapted. With
--images the types are the image-text ones, and each layout must match plain `transformers` itself. A run
goes on where the last one in DIR ended; named types are tried anew. The exit status is 1 if any result is wrong or a
crash, since all else must be refused at the start.
"""

import argparse
import gc
import os
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import transformers  # noqa: E402

from tests.any_model.cases import CHECKS, Case, on_two_ranks, read_log, write_log  # noqa: E402
from tests.any_model.image_cases import IMAGE_CHECKS, ImageCase, on_a_rank  # noqa: E402
from tests.any_model.shrink import TYPES  # noqa: E402
from tests.any_model.shrink_images import IMAGE_TYPES  # noqa: E402
from torchtitan_like.engine.unsplit import UnsplitModel  # noqa: E402
from torchtitan_like.model.probes import Probes  # noqa: E402

PAGE = ROOT / "docs" / "transformers.md"
COLUMNS = ["fsdp", "pipeline", "context", "tensor", "experts", "documents"]
TYPES_A_LAUNCH = 12


def run(kinds: list[str], out: Path, images: bool) -> None:
    """The ranks are forks, which inherit the imports, the surveys and the probes' verdicts."""
    log, runs, probes, probed = out / "results.jsonl", {}, {}, UnsplitModel.probes.func

    def probed_once(unsplit: UnsplitModel) -> Probes:
        return probes.get(text := unsplit.model_args.text()) or probes.setdefault(text, probed(unsplit))

    with mock.patch.object(UnsplitModel, "probes", property(probed_once)), tempfile.TemporaryDirectory() as folder:
        for kind, _, checks in (each.partition(":") for each in kinds):
            if not checks:
                write_log(log, kind, "begun", "")
            case, all_checks = (ImageCase, IMAGE_CHECKS) if images else (Case, CHECKS)
            results, splits = case(Path(folder, kind), kind).run(checks.split(",") if checks else all_checks)
            runs |= splits
            for check, result in results.items():
                write_log(log, kind, check, result)
        on_two_ranks(runs, log, on_a_rank if images else None)
    for kind in (kind for kind in kinds if ":" not in kind):
        write_log(log, kind, "done", "ok")


def table(results: dict[str, dict[str, str]], images: bool) -> str:
    """One row for each set of types that allow the same."""
    groups, counts = defaultdict(list), Counter[str]()
    untried = sorted(kind for kind, found in results.items() if found.get("one process", "").startswith("untried"))
    for kind, found in sorted(item for item in results.items() if item[0] not in untried):
        works = tuple(found.get(column) == "ok" for column in COLUMNS)
        name = f"{kind}\\*" if found.get("own processor", "ok") != "ok" else kind
        groups[works if found.get("one process") == "ok" else None].append(name)
        counts.update(check for check, result in found.items() if result == "ok")
    refused = ", ".join(groups.pop(None, []))
    published = f"{counts['published']} come back as published, and `peft` loads {counts['lora']} adapters"
    own = f"{counts['own processor']} were tried with their own processor, and the others are marked \\*"
    lines = [
        f"Of the {len(results)} types in `transformers` {transformers.__version__}, {counts['one process']} train.",
        f"Of those, {own if images else published}.",
        "",
        "| FSDP2 | pipeline | context | tensor | experts | document masking | types |",
        "|---|---|---|---|---|---|---|",
        f"| {' | '.join(f'**{counts[column]}**' for column in COLUMNS)} | |",
    ]
    for works, kinds in sorted(groups.items(), reverse=True):
        lines.append(f"| {' | '.join('yes' if each else '-' for each in works)} | {', '.join(kinds)} |")
    lines += ["", f"These are refused altogether: {refused}."]
    if untried:
        lines += [
            "",
            f"The script has no tiny model and processor for these, so it says nothing: {', '.join(untried)}.",
        ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="values of `model_type`; by default, all")
    parser.add_argument("--out", type=Path, required=True, help="the folder for results.jsonl, which has each reason")
    parser.add_argument("--write-docs", action="store_true", help="put the table into the docs, once all are tried")
    parser.add_argument("--images", action="store_true", help="try the image-text types, with images")
    options = parser.parse_args()
    types, known, mark = (IMAGE_TYPES, IMAGE_CHECKS, "image table") if options.images else (TYPES, CHECKS, "table")
    named = {kind: checks.split(",") for kind, _, checks in (each.partition(":") for each in options.types)}
    if unknown := named.keys() - set(types):
        manner = "image-text" if options.images else "causal"
        parser.error(f"{min(unknown)} is no {manner} type of transformers {transformers.__version__}")
    if unknown := set().union(*named.values()) - {"", *known}:
        parser.error(f"{min(unknown)} is not a check; there are {', '.join(known)}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / "results.jsonl"
    kinds = options.types or [kind for kind in types if "done" not in read_log(log).get(kind, {})]
    gc.disable()  # Looking through all that the imports made would take a third of the time.
    for start in range(0, len(kinds), TYPES_A_LAUNCH):
        run(kinds[start : start + TYPES_A_LAUNCH], options.out, options.images)
        gc.collect()

    results = read_log(log)
    faults = [
        f"{kind}, {check}: {result}"
        for kind in named or types
        for check, result in results[kind].items()
        if result.startswith(("WRONG", "CRASH"))
    ]
    print(table(results, options.images), *faults, sep="\n")
    if options.write_docs and results.keys() >= set(types):
        text = PAGE.read_text(encoding="utf-8")
        between = rf"(?s)(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)"
        PAGE.write_text(re.sub(between, lambda _: f"{table(results, options.images)}\n", text), "utf-8")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

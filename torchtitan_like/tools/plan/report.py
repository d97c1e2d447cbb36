"""A plan as a table, and as JSON."""

from typing import Any

from torchtitan_like.tools.plan.memory import Memory
from torchtitan_like.tools.plan.search import USABLE, Candidate, Planner
from torchtitan_like.tools.table import aligned


def as_json(entry: Candidate) -> dict[str, Any]:
    return {
        "layout": str(entry.layout),
        "overrides": entry.overrides,
        "memory_bytes": entry.memory.total,
        "memory": entry.memory._asdict(),
        "fits": entry.fits,
        "sent_bytes_per_step": int(entry.speed.sent_bytes),
        "communication_share": entry.speed.waiting,
        "pipeline_bubble": entry.speed.bubble,
        "tokens_per_second": entry.tokens_per_second,
        "days": entry.days,
    }


def unit_for(size: float) -> tuple[str, int]:
    return ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20)


def table(rows: list[list[str]], left: int = 1) -> str:
    return aligned(rows, left)


def as_text(planner: Planner, entries: list[Candidate], gpu: str, top: int) -> str:
    config, best, job = planner.config, entries[0], planner.job
    unit, scale = unit_for(best.memory.total)
    rows = [["layout", "recompute", "microbatches", *Memory._fields, "total", "fits", "sent", "waiting", "bubble"]]
    rows[0] += ["tokens/s", "days"]
    for entry in entries[:top]:
        setting, speed = entry.setting, entry.speed
        layout = f"{entry.layout} {setting.schedule}" if entry.layout.pp > 1 else str(entry.layout)
        sizes = [f"{size / scale:.1f}" for size in (*entry.memory, entry.memory.total)]
        rows.append([layout, setting.recompute, f"{setting.microbatches} of {setting.rows}", *sizes])
        rows[-1] += ["yes" if entry.fits else "no", f"{speed.sent_bytes / scale:.1f}", f"{speed.waiting:.0%}"]
        rows[-1] += [
            f"{speed.bubble:.0%}",
            f"{entry.tokens_per_second:,.0f}",
            f"{entry.days:,.2f}" if entry.days >= 0.01 else "<0.01",
        ]
    flags = " ".join(f"--{key} {value}" for key, value in best.overrides.items())
    usable = f"{USABLE * planner.gpu.memory_gib:,.1f} GiB"
    images = planner.costs.images_in_a_row
    of_images = f" Each is taken to have {images} images of {planner.costs.image.tokens} tokens." if images else ""
    return "\n".join(
        [
            f"{job.title} on {job.world_size} x {gpu}, "
            f"{config.training.batch_size_at(1)} sequences of {config.training.seq_len} tokens a step.{of_images}",
            f"Memory and data sent in a step are {unit} for each GPU; {usable} fit. Speed and days are estimates.\n",
            table(rows, left=2),
            f"\n{sum(entry.fits for entry in entries)} of {len(entries)} layouts fit"
            + ("; --top N shows more." if len(entries) > top else "."),
            f"The best:\n{flags}" if best.fits else f"Use more GPUs or shorter sequences. The smallest:\n{flags}",
        ]
    )

"""What a teacher adds to a rank's memory and to a step's time."""

from dataclasses import replace

from torchtitan_like.engine.teachers import Teacher
from torchtitan_like.parallel.pipeline_rules import count_stages
from torchtitan_like.tools.plan.job import PlannedJob
from torchtitan_like.tools.plan.memory import FLOAT32, Memory
from torchtitan_like.tools.plan.speed import Clock, Speed
from torchtitan_like.tools.plan.split import ModelCosts, Setting, Split
from torchtitan_like.tools.plan.trace import EMBED, HEAD


class TeacherCosts:
    """It is traced as a model that trains, of which only the forward pass counts."""

    def __init__(self, teacher: Teacher, job: PlannedJob) -> None:
        own = teacher.beside(job.run.config)
        model, spec = own.blueprint.requires_grad_(), replace(own.spec, build_terms_fn=None)
        own.config.optimizer.groups, own.config.distillation.teacher, own.config.training.z_loss = [], None, 0.0
        run = replace(job.run, config=own.config, spec=spec, model_args=own.model_args, blueprint=model, plugins=[])
        self.costs = ModelCosts(replace(job, run=run))

    def memory(self, student: Split, setting: Setting, memory: Memory) -> Memory:
        """Adds the teacher's fullest stage. Its pass comes while none of the student's activations live."""
        split, setting = self._like(student, setting)
        width, piped = split.job.dtype.itemsize if split.has_copies else FLOAT32, split.dims.pp > 1
        ranks, gathered = [split.weights(stages) for stages in split.ranks(setting).values()], width * split.sharded
        is_offloaded = split.costs.kind.is_accelerator and split.config.training.enable_cpu_offload
        weights = width * max(rank.shard for rank in ranks) * (not is_offloaded)

        root = split.segments[HEAD].weights.whole + (split.segments[EMBED].weights.whole - split.tied.whole) * (
            not piped
        )
        kept = gathered * root + split.hidden * setting.rows * (setting.microbatches if piped else 1)
        blocks = [segment for name, segment in split.segments.items() if name not in (EMBED, HEAD)]
        weights_in_pass = max((2 * segment.weights.whole for segment in blocks), default=0)
        weights_in_pass += max(rank.whole for rank in ranks) * (not split.reshards)
        # A block that keeps nothing for a backward pass needs about half of what one that does needs.
        own_pass = gathered * weights_in_pass + setting.rows * max(
            u.forward.by_row.max() / 2 for u in blocks or [split.segments[EMBED]]
        )
        activations = int(kept + max(memory.activations, own_pass))
        return memory._replace(weights=memory.weights + int(weights), activations=activations)

    def speed(self, student: Clock, setting: Setting, speed: Speed) -> Speed:
        """Adds the teacher's forward pass, as a third of a training step."""
        split, setting = self._like(student.split, setting)
        own = Clock(split, student.gpu, False, student.efficiency).step(setting)
        share = own.step_seconds / (own.step_seconds + 3 * speed.step_seconds)
        waiting, bubble = ((1 - share) * ours + share * theirs for ours, theirs in zip(speed[2:], own[2:], strict=True))
        return Speed(speed.step_seconds + own.step_seconds / 3, speed.sent_bytes + own.sent_bytes / 3, waiting, bubble)

    def _like(self, student: Split, setting: Setting) -> tuple[Split, Setting]:
        config, pp = self.costs.config, student.dims.pp
        config.parallelism.pipeline_parallel_schedule = setting.schedule  # type: ignore[assignment]
        layers = self.costs.layers(config, pp, count_stages(config.parallelism, pp) if pp > 1 else 1)
        return Split(self.costs, student.layout), setting._replace(recompute="none", layers=layers)

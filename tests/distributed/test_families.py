"""Windows, the hybrid, multi-token prediction and distillation give the run of one process."""

from tests.distributed.test_experts import UNEVEN, check
from tests.distributed.test_layouts import FULL, SELECTIVE, ZERO_BUBBLE
from tests.exact.runs import BFLOAT16, EXACT, check_exact
from tests.families import GPT_OSS, MTP, QWEN3_NEXT
from tests.tiny import tiny_config
from torchtitan_like import Trainer

BRIEF = UNEVEN | {"training.steps": 1, "training.global_batch_size": 5}
WINDOWS, PREDICTING = BRIEF | GPT_OSS, BRIEF | MTP
# Past one chunk of the delta rule. Under tensor parallel, a rank has one key head for two context ranks.
HYBRID = BRIEF | QWEN3_NEXT | {"training.seq_len": 72}
TAUGHT = BRIEF | {"distillation.teacher": "sample-teacher", "distillation.temperature": 2.0}


def test_each_gives_the_run_of_one_process_on_four_ranks(tmp_path):
    Trainer(sparse := tiny_config(tmp_path, MTP | {"model.args.init_std": 0.3}, "teacher")).train()
    check(
        tmp_path,
        *(("tp=2,cp=2,ep=2", settings) for settings in (WINDOWS, HYBRID | FULL, PREDICTING)),
        ("dp_shard=2,pp=2", PREDICTING | ZERO_BUBBLE),
        ("cp=2,pp=2", HYBRID | SELECTIVE),
        ("tp=2,cp=2", TAUGHT),
        ("dp_shard=2,pp=2,ep=2", WINDOWS | {"distillation.teacher": sparse.job.dump_folder}),
    )


def test_each_has_the_bits_of_one_process_in_an_exact_run(tmp_path):
    cases = {
        "windows": ("dp_shard=2", WINDOWS),
        "hybrid": ("pp=2", HYBRID | BFLOAT16),
        "predicting": ("pp=2", PREDICTING),
        "taught": ("dp_shard=2", TAUGHT | BFLOAT16),
        "taught in stages": ("pp=2", TAUGHT | BFLOAT16),
    }
    assert check_exact(tmp_path, {name: (layout, each | EXACT) for name, (layout, each) in cases.items()}) == {}

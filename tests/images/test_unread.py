"""Runs that would look fine, though the model does not get the images that the user means."""

import datasets
import fsspec
import pytest

from tests.images.pictures import captions, loader_of, picture, saved, vision_config, write_records
from tests.images.processors import tiny_processor
from tests.images.test_data import SEEDS, samples_of, write_tar
from tests.images.test_processors import ours
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.config.data import Task
from torchtitan_like.data import build_dataloader, build_tokenizer
from torchtitan_like.data.reading.questions import read_questions
from torchtitan_like.errors import ConfigError
from torchtitan_like.models.transformers.images.processor import reads_images


def test_images_in_a_field_that_is_not_read_are_refused(tmp_path):
    one, two = saved(tmp_path, 1), saved(tmp_path, 2)
    chat = [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}]
    cases = {
        "image": ({"text": "a", "image": one}, {"image_field": "imgs"}),
        "image_path": ({"conversations": chat, "image_path": one}, {}),
        "file_names": ({"text": "a", "file_names": [one, two]}, {}),
        "jpg": ({"text": "a", "jpg": picture(1)}, {}),
    }
    for field, (record, settings) in cases.items():
        datasets.Dataset.from_list([record]).to_parquet(path := tmp_path / f"{field}.parquet")
        with pytest.raises(ConfigError, match=rf'{field}.parquet, row 1: .*image_field = "{field}" reads it'):
            samples_of(tmp_path, {"path": path, **settings}, data__chat_template="plain")
        assert "[1]" in samples_of(tmp_path, {"path": path, "image_field": field}, data__chat_template="plain")[0]


def test_of_two_fields_with_other_images_the_source_must_choose(tmp_path):
    one, two = saved(tmp_path, 1), saved(tmp_path, 2)
    records = [{"prompt": "Q", "completion": "A", "image": one, "images": [each]} for each in (one, two)]
    path = write_records(tmp_path / "a.jsonl", records)
    with pytest.raises(ConfigError, match="line 2: it has both 'image' and 'images'"):
        samples_of(tmp_path, path)
    assert samples_of(tmp_path, {"path": path, "image_field": "images"}) == ["[1]QA|", "[2]QA|"]


def test_a_video_beside_an_image_is_refused(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "image": saved(tmp_path, 1), "video": "a.mp4"}])
    with pytest.raises(ConfigError, match="line 1: it has 'video'"):
        samples_of(tmp_path, path)


def test_captions_in_files_beside_their_images_are_refused(tmp_path):
    saved(tmp_path, 3)
    (tmp_path / "3.txt").write_text("three " * 20)
    with pytest.raises(ConfigError, match="3.txt looks like the caption of .*3.png"):
        loader_of(vision_config(tmp_path, tmp_path / "*.txt"))
    assert loader_of(vision_config(tmp_path, {"path": tmp_path / "*.txt", "image_field": ""})).corpus.opened[0].tokens


@pytest.mark.parametrize("name", ["first.jsonl", "late.jsonl", "a.parquet", "a.tar", "chats.tar", "url.jsonl"])
def test_a_text_model_passes_over_images_only_if_the_source_says_so(tmp_path, name):
    plain, record = {"text": "a dog"}, {"text": "a cat " * 20, "image": saved(tmp_path, 1)}
    path = tmp_path / name
    if name == "a.parquet":
        datasets.Dataset.from_list([record]).to_parquet(path)
    elif name == "a.tar":
        write_tar(path, {"0.txt": b"a cat " * 20, "0.jpg": b"?"})
    elif name == "chats.tar":
        write_tar(path, {"0.json": b'{"prompt": "Q", "completion": "A"}', "0.jpg": b"?"})
    else:
        write_records(path, [plain] * 300 * (name == "late.jsonl") + [record])
    if name == "url.jsonl":
        fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/{name}", path.read_bytes())
        path = url

    def tokens(**settings):
        source = {"path": str(path), "stream": False, **settings}
        more = {"training.dataset_path": None, "data.chat_template": "plain", "training.seq_len": 64}
        config = tiny_config(tmp_path, more | {"data.sources": [source]})
        loader = build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=build_tokenizer(config), job_config=config)
        return loader.corpus.opened[0].tokens

    assert tokens(image_field="")  # What this leaves in the cache must not hide the images.
    with pytest.raises(ConfigError, match=f'{name} has images .* image_field = ""'):
        tokens()


def test_an_image_text_type_says_that_it_takes_a_url_for_text(tmp_path, capsys):
    assert not reads_images(vision_config(tmp_path, "memory://captioned.tar"))
    assert "captioned is a URL, which is not searched for images" in "".join(capsys.readouterr())


def test_a_task_with_images_is_refused(tmp_path):
    question = {"question": "Which?", "choices": ["a", "b"], "answer": "a", "image": "1.png"}
    path = str(write_records(tmp_path / "task.jsonl", [question]))
    with pytest.raises(ConfigError, match="line 1: it has 'image', and a task is asked in text alone; .*may_drop"):
        read_questions(Task(path=path))
    assert len(read_questions(Task(path=path, may_drop=["image"]))) == 1


def test_all_captions_of_an_image_are_held_out_together(tmp_path):
    names = [saved(tmp_path, seed) for seed in range(20)]
    path = write_records(tmp_path / "a.jsonl", [{"text": text, "image": name} for text in "abcde" for name in names])
    source = loader_of(vision_config(tmp_path, path, validation__enable=True, validation__fraction=0.3)).corpus.opened[
        0
    ]
    trained, held = (
        {SEEDS[image.pixels().tobytes()] for n in range(len(samples)) for image in samples.sample(n, True).images}
        for samples in (source.training, source.validation)
    )
    assert trained and held and trained ^ held == set(range(20))


def test_training_leaves_out_an_image_that_a_validation_set_has_under_another_caption_and_name(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "image": saved(tmp_path, seed)} for seed in range(6)])
    picture(2).save(tmp_path / "copy.png")
    held = write_records(tmp_path / "b.jsonl", [{"text": "b", "images": ["copy.png", "4.png", saved(tmp_path, 9)]}])
    config = vision_config(tmp_path, path, validation__enable=True, validation__dataset_path=str(held))
    samples = loader_of(config).corpus.opened[0].training
    images = [image for n in range(len(samples)) for image in samples.sample(n, True).images]
    assert sorted(SEEDS[image.pixels().tobytes()] for image in images) == [0, 1, 3, 5]


def test_a_record_from_a_url_names_no_local_file_outside_the_image_folder(tmp_path):
    (folder := tmp_path / "images").mkdir()
    private = tmp_path / saved(tmp_path, 1)

    def read(number, image, **settings):
        url = f"memory://{tmp_path.name}/{number}.jsonl"
        fsspec.filesystem("memory").pipe(url, f'{{"text": "a", "image": "{image}"}}\n'.encode())
        return samples_of(tmp_path, {"path": url, "image_field": "image", "stream": False, **settings})

    within = {"image_folder": str(folder)}
    cases = [(private, {}), (private.as_uri(), within), ("../1.png", within)]
    for number, (image, settings) in enumerate([*cases, (f"local://{private}", {"fetch_images": True})]):
        with pytest.raises(ConfigError, match="line 1: .* this machine"):
            read(number, image, **settings)
    assert read(9, saved(folder, 2), **within) == ["[2]a|"]


def test_a_thin_line_is_refused_before_a_processor_scales_it_up(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "image": saved(tmp_path, 1, (1, 201))}])
    config = vision_config(tmp_path, path)
    with pytest.raises(ConfigError, match="a.jsonl, line 1: a 1 x 201 image has one side over 200 times the other"):
        loader_of(config, ours(tmp_path, tiny_processor("llava"), config))


def test_a_teacher_must_take_images_as_the_student_does(tmp_path):
    path = captions(tmp_path)
    Trainer(vision_config(tmp_path, path, run="teacher", training__steps=1)).train()
    settings = {"distillation__teacher": str(tmp_path / "teacher"), "training__steps": 1}
    with pytest.raises(ConfigError, match="it makes other tokens or pixels of an image than the student"):
        Trainer(vision_config(tmp_path, path, model__args__merge=2, **settings))
    with pytest.raises(ConfigError, match="the student reads images, and it cannot"):
        Trainer(vision_config(tmp_path, path, distillation__teacher="sample-teacher"))
    Trainer(vision_config(tmp_path, path, model__args__vit_dim=4, **settings)).train()


def test_a_student_that_equals_its_teacher_has_nothing_to_learn_from_it_on_images(tmp_path):
    path, teacher = captions(tmp_path), str(tmp_path / "teacher")
    settings = {"training__steps": 1, "model__args__init_std": 0.3}
    Trainer(vision_config(tmp_path, path, run="teacher", **settings)).train()
    config = vision_config(
        tmp_path, path, distillation__teacher=teacher, checkpoint__initial_load_path=teacher, **settings
    )
    Trainer(config).train()
    assert logged(config, "loss/distill") == pytest.approx([0], abs=1e-6)


def test_a_budget_of_flops_is_refused_since_it_would_leave_out_the_images(tmp_path):
    with pytest.raises(ConfigError, match="training.flops cannot know"):
        Trainer(vision_config(tmp_path, captions(tmp_path), training__steps=None, training__flops=1e9))


def test_a_stray_picture_in_a_tar_of_text_belongs_to_no_record(tmp_path):
    write_tar(path := tmp_path / "a.tar", {"0.txt": b"a cat " * 20, "logo.png": b"?", "1.txt": b"a dog " * 20})
    config = tiny_config(tmp_path, {"training.dataset_path": str(path)})
    loader = build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=build_tokenizer(config), job_config=config)
    assert loader.corpus.opened[0].tokens >= 240


@pytest.mark.parametrize("value", ["https://example.org/lead.jpg", "python:3.12", {"width": 640}, [], 3])
def test_a_text_model_trains_on_a_record_whose_image_field_only_describes_it(tmp_path, value):
    write_records(path := tmp_path / "news.jsonl", [{"text": "a cat " * 20, "image": value}])
    config = tiny_config(tmp_path, {"training.dataset_path": str(path)})
    loader = build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=build_tokenizer(config), job_config=config)
    assert loader.corpus.opened[0].tokens >= 120

"""Records with images in each of their forms, their order, and what is refused."""

import base64
import functools
import http.server
import io
import json
import tarfile
import threading

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from tests.images.pictures import as_bytes, captions, loader_of, picture, saved, vision_config, write_records
from tests.tiny import tiny_config, write_corpus
from torchtitan_like.data import build_dataloader, build_tokenizer, open_validation_sets
from torchtitan_like.data.images.files import ImageFile, decode
from torchtitan_like.data.images.sources import has_images
from torchtitan_like.errors import ConfigError
from torchtitan_like.tools.peek import as_text, peek

END = "<|endoftext|>"
SEEDS = {picture(seed).tobytes(): seed for seed in range(200)}


def spelled(sample):
    """The bytes of a sample as text, with `[n]` for the picture of that seed, and `|` for an end."""
    letters = ["|" if id == 256 else chr(id) for id in sample.tokens.tolist()]
    for image in sample.images:
        assert image.stop - image.start == 4
        assert not sample.trained[image.start : image.stop].any()
        letters[image.start : image.stop] = [f"[{SEEDS[image.pixels().tobytes()]}]", "", "", ""]
    return "".join(letters)


def samples_of(folder, source, **settings):
    samples = loader_of(vision_config(folder, source, **settings)).corpus.opened[0].training
    return [spelled(samples.sample(number, True)) for number in range(len(samples))]


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_documents_place_their_images_in_any_usual_way(tmp_path):
    one, two = saved(tmp_path, 1), saved(tmp_path, 2)
    inline = "data:image/png;base64," + base64.b64encode(as_bytes(picture(3))).decode()
    forms = {
        "no image|": {"text": "no image", "images": []},
        "[1]cat|": {"text": "cat", "image": one},
        "[2][1]both|": {"Text": "both", "Images": [two, str(tmp_path / one)]},
        "a[3]b[2]|": {"text": "a<image>b<image>", "images": [inline, two]},
        "a\n\nb[1][2]c|": {"texts": ["a", "b", None, None, "c"], "images": [None, None, one, two, None]},
        "a[2]|": {"content": [{"type": "text", "text": "a"}, {"type": "image", "path": two}]},
        '[{"type": "image"}]|': {"text": '[{"type": "image"}]', "meta": [{"type": "image", "url": "u"}]},
        "[1]dos|": {"image": f" .\\{one}", "text": "dos"},
        "[2]dog|": {"file_name": two, "caption": "dog"},
    }
    path = write_records(tmp_path / "forms.jsonl", forms.values())
    assert samples_of(tmp_path, path, training__seq_len=128) == ["".join(forms)]


def test_an_image_without_a_caption_is_left_out_and_reported(tmp_path, capsys):
    records = [{"text": text, "image": saved(tmp_path, 1)} for text in ("a", " ", "<image>\n")]
    assert samples_of(tmp_path, write_records(tmp_path / "a.jsonl", records)) == ["[1]a|"]
    assert f"left out 2 with images but no text, the first at {tmp_path}/a.jsonl, line 2" in capsys.readouterr().err


def test_chats_place_their_images_in_any_usual_way(tmp_path):
    one, two, answer = saved(tmp_path, 1), saved(tmp_path, 2), {"role": "assistant", "content": "A"}

    def asking(*parts):
        return [{"role": "user", "content": [{"type": "text", "text": "Q"}, *parts]}]

    forms = {
        "Q": {"messages": [*asking(), answer]},
        "Q[1][2]": {"messages": [*asking({"type": "image"}, {"type": "image"}), answer], "images": [one, two]},
        "Q[2]": {"completion": [answer], "prompt": asking({"type": "image", "text": None}), "images": [two]},
        "[1]Q": {"messages": [{"role": "user", "content": "Q"}, answer], "image": one},
        "Q[1]": {"messages": json.dumps([*asking({"type": "image_url", "image_url": {"url": one}}), answer])},
        "Q[2][1]": {
            "messages": [*asking({"type": "image", "path": two}, {"type": "image"}), answer],
            "images": [one, two],
        },
        "[2]\nQ": {"conversations": [{"from": "human", "value": "<image>\nQ"}, answer], "image": two},
    }
    found = samples_of(tmp_path, write_records(tmp_path / "chats.jsonl", forms.values()), data__chat_template="plain")
    assert found == [f"User:\n{question}\n\nAssistant:\nA|" for question in forms]


def test_a_chat_can_be_read_without_its_images(tmp_path):
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q"}]}
    record = {"messages": [question, {"role": "assistant", "content": "A"}], "images": ["gone.png"]}
    source = {"path": write_records(tmp_path / "a.jsonl", [record]), "image_field": ""}
    assert samples_of(tmp_path, source, data__chat_template="plain") == ["User:\nQ\n\nAssistant:\nA|"]


def test_questions_in_pairs_are_a_chat_and_several_captions_are_a_document_each(tmp_path):
    pairs = [{"user": "Q", "assistant": "A", "source": "made up"}, {"user": "R", "assistant": "B"}]
    path = write_records(tmp_path / "a.jsonl", [{"images": [saved(tmp_path, 1)], "texts": pairs}])
    found = samples_of(tmp_path, path, data__chat_template="plain", training__seq_len=64)
    assert found == ["User:\n[1]Q\n\nAssistant:\nA|User:\nR\n\nAssistant:\nB|"]
    path = write_records(tmp_path / "b.jsonl", [{"image": "1.png", "caption": ["a", "b"]}])
    assert samples_of(tmp_path, {"path": path, "text_field": "caption.*"}) == ["[1]a|[1]b|"]


def test_a_column_of_datasets_is_read_from_parquet_and_arrow(tmp_path):
    features = datasets.Features({"text": datasets.Value("string"), "images": datasets.List(datasets.Image())})
    table = datasets.Dataset.from_dict({"text": ["a", "b"], "images": [[], [picture(1), picture(2)]]}, features)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    assert samples_of(tmp_path, tmp_path / "rows.parquet") == samples_of(tmp_path, tmp_path / "saved") == ["a|[1][2]b|"]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_webdataset_captions_are_read_and_only_a_compressed_archive_is_copied(tmp_path, mode):
    members = {"x/0.png": as_bytes(picture(1)), "x/0.txt": b"one", "x/0.json": b'{"url": "u", "score": 1}'}
    members |= {"x/1.a.png": as_bytes(picture(2)), "x/1.b.PNG": as_bytes(picture(3))}
    members |= {"x/1.json": b'{"text": "<image>or<image>", "images": ["b.png", "a.png"], "score": 2}'}
    path = write_tar(tmp_path / ("a.tar" if mode == "w" else "a.tar.gz"), members, mode)
    assert samples_of(tmp_path, path, data__cache_folder=str(tmp_path / "cache")) == ["[1]one|[3]or[2]|"]
    (blob,) = (tmp_path / "cache").rglob("images")
    assert (members["x/0.png"] in blob.read_bytes()) == (mode != "w")
    assert samples_of(tmp_path, {"path": path, "where": "score > 1"}) == ["[3]or[2]|"]
    assert samples_of(tmp_path, {"path": path, "image_field": ""}, training__seq_len=3)[0] == "one|"


def test_a_long_document_is_cut_between_images_and_loses_no_label(tmp_path):
    text = "".join(f"{'abcdefghijk'[:n]}<image>" for n in range(1, 12))
    path = write_records(tmp_path / "a.jsonl", [{"text": text, "images": [saved(tmp_path, n) for n in range(11)]}])
    for seq_len in range(5, 14):
        samples = loader_of(vision_config(tmp_path, path, training__seq_len=seq_len)).corpus.opened[0].training
        all_samples = [samples.sample(number, True) for number in range(len(samples))]
        labels = np.concatenate([sample.tokens[sample.trained] for sample in all_samples])
        assert sorted(labels) == sorted([*text.replace("<image>", "").encode()[1:], 256])
        images = [(image, sample) for sample in all_samples for image in sample.images]
        assert sorted(SEEDS[image.pixels().tobytes()] for image, _ in images) == list(range(11))
        assert all(image.stop < len(sample.tokens) for image, sample in images)
    with pytest.raises(ConfigError, match=r"images that take more than training.seq_len = 4 .*a.jsonl, line 1"):
        loader_of(vision_config(tmp_path, path, training__seq_len=4))


def rows_of(batch):
    inputs, labels = batch
    pixels = [sample.get("pixel_values", torch.empty(0)) for sample in inputs["images"].samples]
    return [
        [x.tolist() for x in row] for row in zip(inputs["input"], inputs["image_slots"], labels, pixels, strict=True)
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_images_mix_with_text_in_one_order_on_any_ranks_and_workers_and_after_a_resume(tmp_path, stream):
    sources = [{"path": captions(tmp_path), "weight": 3, "stream": stream}]
    sources += [{"path": write_corpus(tmp_path / "corpus.jsonl"), "weight": 1}]
    config = vision_config(tmp_path, *sources)
    whole = loader_of(config)
    batches = iter(whole)
    expected = [rows_of(next(batches)) for _ in range(2)]
    state = whole.state_dict()
    expected += [rows_of(next(batches)) for _ in range(2)]
    assert [whole.source_of(index) for index in range(16)].count(0) == 12
    assert sum(len(row[3]) for batch in expected for row in batch) >= 12

    parts = [loader_of(vision_config(tmp_path, *sources, data__num_workers=int(n == 0)), None, 3, n) for n in range(3)]
    for part in parts:
        part.load_state_dict(state)
    for rows, *shares in zip(expected[2:], *parts, strict=False):
        assert [row for share in shares for row in rows_of(share)][:4] == rows


def test_a_worker_sends_all_of_a_batchs_pixels_in_one_piece_of_memory(tmp_path):
    inputs, _ = next(iter(loader_of(vision_config(tmp_path, captions(tmp_path), data__num_workers=1))))
    places = [each["pixel_values"].untyped_storage().data_ptr() for each in inputs["images"].samples if each]
    assert len(places) > len(set(places)) == 1


def test_photographs_are_read_as_transformers_reads_them(tmp_path):
    turned, photo = Image.Exif(), picture(0)
    turned[0x0112] = 6
    translucent = Image.merge("RGBA", [*photo.split(), picture(1).convert("L")])
    files = [as_bytes(photo, "JPEG", exif=turned), as_bytes(photo, "WEBP", exif=turned), as_bytes(translucent)]
    files += [as_bytes(photo.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    files += [as_bytes(photo.convert("P"), transparency=3), as_bytes(photo.convert("I").convert("I;16"), "TIFF")]
    for content in files:
        (tmp_path / "photo").write_bytes(content)
        assert np.array_equal(decode(ImageFile("", content)), load_image(str(tmp_path / "photo")))
    assert decode(ImageFile("", files[0])).size == (9, 12)


def test_a_bad_image_is_named_by_file_and_line_or_skipped(tmp_path):
    good = saved(tmp_path, 1)
    (tmp_path / "cut.jpg").write_bytes(as_bytes(picture(1, (200, 200)), "JPEG")[:5000])
    (tmp_path / "page.png").write_text("<html>")
    (tmp_path / "huge.ppm").write_bytes(b"P5 20000 20000 255 ")
    problems = {
        "gone.png does not exist": {"image": "gone.png"},
        "cut.jpg is broken .*truncated": {"image": "cut.jpg"},
        "page.png is broken, or none of JPEG": {"image": "page.png"},
        "huge.ppm has more than 178,956,970 pixels": {"image": "huge.ppm"},
        "an image is 7, where a path": {"images": [7]},
        "places for 2 images, and it has 1": {"image": good, "text": "<image><image>"},
        "places for 1 image, and it has 2": {"images": [good, good], "text": [{"type": "image"}]},
        "it has 2 texts": {"image": good, "text": ["a", "b"]},
    }
    first = {"text": "a", "image": good}
    for number, (problem, record) in enumerate(problems.items()):
        with pytest.raises(ConfigError, match=rf"{number}.jsonl, line 2: .*{problem}"):
            samples_of(tmp_path, write_records(tmp_path / f"{number}.jsonl", [first, {"text": "b"} | record]))
    path = write_records(tmp_path / "all.jsonl", [first, *({"text": "b"} | record for record in problems.values())])
    assert samples_of(tmp_path, path, data__on_error="skip") == ["[1]a|"]


def test_an_image_that_changes_is_refused_and_its_new_tokens_are_another_source(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "image": saved(tmp_path, 1)}])
    loader = loader_of(config := vision_config(tmp_path, path))
    next(iter(loader))
    picture(2).save(tmp_path / "1.png")
    with pytest.raises(ConfigError, match=r"a.jsonl, line 1: the image .*1.png has changed since it was prepared"):
        next(iter(loader))
    path.touch()
    assert samples_of(tmp_path, path) == ["[2]a|"]
    with pytest.raises(ConfigError, match="earlier steps|has changed|other"):
        loader_of(config).load_state_dict(loader.state_dict())


def test_a_url_is_fetched_only_if_the_source_says_so_and_only_once(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        path = write_records(tmp_path / "a.jsonl", [{"text": "a", "image": f"{site}/{saved(tmp_path, 1)}"}])
        with pytest.raises(ConfigError, match=r"line 1: the image http.* is a URL .*fetch_images = true"):
            samples_of(tmp_path, path)
        assert asked == []
        assert samples_of(tmp_path, {"path": path, "fetch_images": True}) == ["[1]a|"]
        gone = write_records(tmp_path / "b.jsonl", [{"text": "a", "image": "2.png"}])
        with pytest.raises(ConfigError, match="2.png could not be downloaded .it was not found"):
            samples_of(tmp_path, {"path": gone, "fetch_images": True, "image_folder": site})
        write_tar(tmp_path / "a.tar", {"0.png": as_bytes(picture(3)), "0.txt": b"far"})
        remote = {"path": f"{site}/a.tar", "stream": False}
        with pytest.raises(ConfigError, match="a.tar, line 1 has images"):
            samples_of(tmp_path, remote)
        streamed = loader_of(vision_config(tmp_path, remote | {"image_field": "png", "stream": True}))
        assert spelled(streamed.corpus.sample(0)) == "[3]far|"
        server.shutdown()
    assert samples_of(tmp_path, {"path": path, "fetch_images": True}) == ["[1]a|"]


def test_images_are_never_passed_over_in_silence(tmp_path):
    late = write_records(tmp_path / "late.jsonl", [{"text": "a"}] * 300 + [{"text": "b", "image": saved(tmp_path, 1)}])
    assert not has_images(vision_config(tmp_path, late))
    with pytest.raises(ConfigError, match=r'late.jsonl, line 301 has images, .*image_field = "images"'):
        samples_of(tmp_path, late)
    source = {"path": late, "image_field": "image"}
    assert has_images(vision_config(tmp_path, source))
    assert "[1]b|" in "".join(samples_of(tmp_path, source))
    config = tiny_config(tmp_path, {"training.dataset_path": None, "data.sources": [source | {"path": str(late)}]})
    with pytest.raises(ConfigError, match="has image_field, but the model reads only text"):
        build_dataloader(dp_world_size=1, dp_rank=0, tokenizer=build_tokenizer(config), job_config=config)


def test_documents_that_differ_only_in_their_images_are_no_duplicates(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "image": saved(tmp_path, n)} for n in (1, 2, 1)])
    assert samples_of(tmp_path, {"path": path, "dedup": True}) == ["[1]a|[2]a|"]


def test_held_out_documents_keep_their_images(tmp_path):
    config = vision_config(tmp_path, captions(tmp_path), validation__enable=True, validation__fraction=0.4)
    loader = loader_of(config)
    (held,), trained = open_validation_sets(config, loader.corpus.encoder), loader.corpus.opened[0].training
    count = sum(len(each.get("pixel_values", ())) for (x, _), _ in held.shares() for each in x["images"].samples)
    assert 0 < count == 12 - sum(len(trained.sample(n, True).images) for n in range(len(trained)))


def test_peek_shows_where_each_image_sits_and_where_it_came_from(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "x"}, {"text": "a<image>b", "image": saved(tmp_path, 1)}])
    found = json.loads(json.dumps(peek(vision_config(tmp_path, path), step=1)))
    image = {"image": str(tmp_path / "1.png"), "width": 12, "height": 9, "start": 3, "tokens": 4, "trained": False}
    assert image in found["samples"][0]["documents"][1]["spans"]
    assert (
        f'a.jsonl:2\n    context: "a" [image "{tmp_path}/1.png", 12 x 9, 4 tokens]\n    trained: "b" {END}'
        in as_text(found)
    )

"""Nothing leaks, and nothing that came with a run is run unasked."""

import hashlib
import json
import shutil
import stat
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomli_w

import torchtitan_like
from tests.checkpoint.runs import train
from tests.tiny import logged, tiny_file, write_corpus
from torchtitan_like import ConfigError, Plugin, load_config, register_plugin, tune
from torchtitan_like.config.trust import TASKS, StoredConfig
from torchtitan_like.kernels import library
from torchtitan_like.plugins import registry
from torchtitan_like.redact import redact
from torchtitan_like.runtime.cache import make_cache_folder, restrict_like
from torchtitan_like.snapshot import take_snapshot

SECRET = "DUMMY-VALUE-1234"


def files_with(text, *folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "form",
    [
        *('api_key = "{}"', "+SERVICE_API_KEY={}", "export OTHER_TOKEN={}", '  "clientSecret": "{}",', "password: {}"),
        *("ftp://me:{}@host/a", "https://{}@host/a", "https://host/a?n=1&X-Amz-Signature={}", "'Bearer {}'"),
        *('os.environ["WANDB_API_KEY"] = "{}"', '"Server=db;Pwd={};Uid=me"', "hf auth login --token {}"),
        *('api_keys = ["{}"]', "see token={} for access", "https://discord.com/api/webhooks/1/{}", "smtp_pass: {}"),
    ],
)
def test_a_secret_in_text_is_hidden(form):
    assert SECRET not in redact(f"before\n{form.format(SECRET)}\nafter\n")


def test_settings_are_hidden_by_name_and_those_of_the_model_are_not():
    hidden = {"token": "abc", "hfToken": "abc", "password": 1234, "api-keys": ["abc"], "credentials": {"user": "abc"}}
    hidden |= {"key": "abc-1234-def", "accesstoken": "abc", "tokens": ["abc-1234-def"], "bearer": "abc"}
    hidden |= {"plugins.a.credentials.user": "abc", "plugins.a.token": {"choices": ["abc"]}}
    assert "abc" not in str(redact(hidden)) and redact(hidden)["password"] == "***"
    kept = {"eos_token": "END", "think_token": "<t>", "sort_key": "q_proj", "max_tokens": 5, "secret_file": "a.txt"}
    kept |= {"path": "abfs://container@account/a", "hub": "hf://datasets/a/b@main/c"}
    kept |= {"yes_token": "Yes", "key": "layer_12_q", "tokens": "20000000k", "file": "data/key=2024abcd/a.jsonl"}
    assert redact(kept) == kept


def test_ordinary_code_comes_through_unchanged():
    code = 'token = next_token\nkey = "q_proj"\npassword: str\napi_key = os.environ["KEY"]\nf"ftp://{me}:{word}@host"\n'
    assert redact(code) == code  # As in a patch.
    code += 'secret_word = "banana"\napi_key = key1\nwebhook_method = "POST"\nkey = "Conv2dLayer"\n'
    package = Path(torchtitan_like.__file__).parent
    for text in (code, *(file.read_text() for file in package.glob("**/*.py"))):
        assert redact(text, is_code=True) == text


def test_no_file_of_a_run_its_cache_or_its_export_holds_a_secret_and_it_resumes(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    register_plugin(type("Notify", (Plugin,), {}), ["notify"])
    write_corpus(tmp_path / "served/a.jsonl")
    handler = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://me:{SECRET}@127.0.0.1:{server.server_port}/a.jsonl"
        settings = {"training.dataset_path": url, "plugins.notify.token": SECRET}
        file = tiny_file(tmp_path, settings | {"data.cache_folder": str(tmp_path / "cache")})
        said = [cli("train", file, "--training.steps", steps, "--job.print_config") for steps in (2, 3)]
        server.shutdown()
    assert [status for status, *_ in said] == [0, 0] and "Resumed" in said[1][2] and SECRET not in str(said)
    assert "plugins.notify" not in said[1][2].partition("Changed")[2]
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert files_with(SECRET, *(tmp_path / name for name in ("run", "cache", "out"))) == []


def test_a_snapshot_holds_no_secret_and_is_no_more_readable_than_its_source(tmp_path):
    (project := tmp_path / "project").mkdir()
    files = {".env": f"ANY={SECRET}", "run.toml": f'api_key = "{SECRET}"', "model.py": "api_key = key1"}
    files |= {"hf_token.txt": SECRET, "secrets.yaml": f"a: {SECRET}"}
    for name, text in files.items():
        (project / name).write_text(text)
    (project / "model.py").chmod(0o600)
    copy = take_snapshot(tmp_path / "copies", root=project)
    assert copy.files == ["model.py", "run.toml"] and files_with(SECRET, copy.path) == []
    assert (copy.path / "model.py").read_text() == files["model.py"]
    assert stat.S_IMODE((copy.path / "model.py").stat().st_mode) == 0o600


def test_a_copy_is_open_only_to_those_who_can_read_its_source(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    make_cache_folder(tmp_path / "shared/tokens")
    assert stat.S_IMODE((tmp_path / "shared/tokens").stat().st_mode) == 0o1777
    tmp_path.chmod(0o700)
    sources = {"/dev/null": 0o755, write_corpus(tmp_path / "a"): 0o700, "https://a/b": 0o755, "s3://a/b": 0o700}
    for number, (source, mode) in enumerate(sources.items()):
        (copy := tmp_path / str(number)).mkdir()
        copy.chmod(0o755)
        restrict_like(copy, [source])
        assert stat.S_IMODE(copy.stat().st_mode) == mode


def test_no_command_runs_code_that_came_with_a_run(tmp_path, cli):
    (tmp_path / "made").mkdir()
    (tmp_path / "made/leaky_extra.py").write_text("")
    train(tmp_path, {"job.imports": [str(tmp_path / "made/leaky_extra.py")], "training.exact": True}, run="made")
    run = tmp_path / "made"
    (run / "leaky_extra.py").write_text("raise SystemExit('it ran')")
    commands = [["peek", run], ["generate", run / "checkpoint/step-2"], ["replay", run, "--step", 3], ["eval", run]]
    commands += [[name, run / "config.toml"] for name in ("peek", "config", "prepare", "train")]
    commands += [["train", run / "provenance/launch-1.toml"], ["config", run / "provenance/launch-1.toml"]]
    for command in commands:
        status, _, err = cli(*command)
        assert status == 2 and "which came with the run" in err, command
    assert cli("peek", run, "--imports")[0] == 0
    stored = run / "config.toml"
    stored.write_text(stored.read_text().replace("snapshot = false", "snapshot = true"))
    assert "job.snapshot names a copy of code" in cli("train", stored, "--job.imports", "[]")[2]


@pytest.mark.parametrize(("folder", "imports"), [("run/tasks", None), (".", None), ("mine", [])])
def test_a_stored_task_folder_is_code(tmp_path, folder, imports):
    (tmp_path / "run/tasks").mkdir(parents=True)
    (tmp_path / "run/tasks/mine.yaml").touch()
    tables = {"validation": {"tasks": [{"name": "mine", "include_path": str(tmp_path / folder)}]}}
    with pytest.raises(ConfigError, match="give it with --validation.tasks.0.include_path"):
        StoredConfig(tables, [str(tmp_path / "run")], imports=imports).check(TASKS)
    StoredConfig(tables, [str(tmp_path / "run")], given=["validation.tasks"], imports=imports).check(TASKS)


def test_a_run_cannot_bring_this_machines_files_into_view(tmp_path, cli):
    train(tmp_path, {"training.steps": 1})
    private, record = write_corpus(tmp_path / "private.jsonl", seed=1), tmp_path / "run/run_record.json"
    stored = json.loads(record.read_text())
    for path, message in ((private, "did not read this data"), (tmp_path / ".ssh/id", "may hold credentials")):
        stored["config"]["training"]["dataset_path"] = str(path)
        record.write_text(json.dumps(stored))
        assert message in cli("peek", tmp_path / "run")[2]
    (tmp_path / "run/checkpoint/tokenizer/chat_template.jinja").symlink_to(private)
    assert "outside the run" in cli("export", tmp_path / "run", tmp_path / "out")[2]


def test_a_student_keeps_the_checkpoint_that_teaches_it(tmp_path):
    train(tmp_path, {"training.steps": 2}, run="teacher")
    taught = {"distillation.teacher": str(tmp_path / "teacher"), "lr_scheduler.decay_ratio": 0.0}
    unbroken = train(tmp_path, taught | {"training.steps": 3}, run="unbroken")
    train(tmp_path, taught | {"training.steps": 1})
    train(tmp_path, {"training.steps": 4, "checkpoint.keep_latest_k": 1}, run="teacher")
    train(tmp_path, taught | {"training.steps": 2})
    shutil.rmtree(tmp_path / "teacher")
    resumed = train(tmp_path, taught | {"training.steps": 3})
    assert logged(resumed.config, "loss/distill") == logged(unbroken.config, "loss/distill")


def test_a_damaged_kernel_library_is_built_again(tmp_path, monkeypatch):
    builds, loaded = [], []
    monkeypatch.setenv("TORCHTITAN_LIKE_CACHE", str(tmp_path))
    monkeypatch.setattr(
        library.subprocess, "run", lambda command, **_: builds.append(Path(command[-1]).write_text("ab"))
    )
    monkeypatch.setattr(library.ctypes, "CDLL", lambda path: loaded.append(Path(path).read_text()))
    for damage in (None, None, "a", "\0b", None):
        if damage:
            next(tmp_path.glob("kernels/*.so")).write_text(damage)
        library.library.__wrapped__()
    assert len(builds) == 3 and loaded == ["ab"] * 5


NOTIFY = """
import hashlib
from torchtitan_like import Plugin, register_plugin

class Notify(Plugin):
    def check(self, probes):
        for secret in self.required("notify").values():
            assert hashlib.sha256(secret.rstrip("ab").encode()).hexdigest() == "{digest}"

register_plugin(Notify, ["notify"])
"""


def test_a_sweeps_trials_get_its_secrets_and_its_files_do_not(tmp_path, cli, capfd, monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.chdir(tmp_path)
    Path("notify_plugin.py").write_text(NOTIFY.format(digest=hashlib.sha256(SECRET.encode()).hexdigest()))
    imports = {"job.imports": ["notify_plugin.py"]}
    base = tiny_file(".", imports | {"plugins.notify.token": SECRET})
    space = {"plugins.notify.api_key": {"choices": [f"{SECRET}a", f"{SECRET}b"]}}
    tables = {"set": {"plugins.notify.password": SECRET}, "space": space, "sampler": "grid"}
    Path("sweep.toml").write_text(tomli_w.dumps({"config": str(base), "folder": "sweep", "metric": "loss", **tables}))
    for trials in (1, 2):
        status, table, err = cli("sweep", "sweep.toml", "--trials", trials)
        assert status == 0 and table.count("complete") == trials, err
        assert SECRET not in table + err and f"*** (choice {trials})" in table
    assert cli("eject", base, "sweep/recipe.py")[0] == 0
    assert files_with(SECRET, tmp_path / "sweep") == []
    assert load_config("sweep/best.toml").plugins == {"notify": dict.fromkeys(["token", "password", "api_key"], "***")}
    assert "give those that a plugin needs as flags" in capfd.readouterr().err

    tiny_file(".", imports)
    status, _, err = cli("sweep", "sweep.toml", "--trials", 3)
    assert status == 2 and "has lost a secret" in err


def test_a_tuned_function_gets_the_secrets_of_its_space_and_the_folder_does_not(tmp_path, capfd):
    space = {"token": [SECRET, SECRET * 2], "url": [f"https://me:{SECRET}@host/a"]}
    for trials in (1, 2):
        settings = {"folder": tmp_path / "search", "snapshot": False, "sampler": "grid", "direction": "maximize"}
        result = tune(lambda params: len(params["token"]), space, trials, **settings)
    assert result.best_value == 2 * len(SECRET) and result.best_params["token"] == SECRET * 2
    assert files_with(SECRET, tmp_path) == [] and SECRET not in repr(result) + str(capfd.readouterr())
